// Makes a process's direct reads arrive as if from one disk of BYTES_PER_SECOND. Linux only.
//
//   cc -O1 -shared -fPIC benchmarks/tiers/slow_disk.c -o /tmp/slow_disk.so
//   LD_PRELOAD=/tmp/slow_disk.so headrace bench MODEL --ram SIZE
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef BYTES_PER_SECOND
#define BYTES_PER_SECOND 0.7e9
#endif

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static double busy_until;

static struct timespec queue_read(size_t bytes) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const double now = time.tv_sec + time.tv_nsec * 1e-9;
  pthread_mutex_lock(&mutex);
  const double end = busy_until = (busy_until > now ? busy_until : now) + bytes / BYTES_PER_SECOND;
  pthread_mutex_unlock(&mutex);
  return (struct timespec){(time_t)end, (long)((end - (time_t)end) * 1e9)};
}

ssize_t pread(int file, void* buffer, size_t bytes, off_t offset) {
  struct timespec end = {0};
  if (fcntl(file, F_GETFL) & O_DIRECT) end = queue_read(bytes);
  const ssize_t got = syscall(SYS_pread64, file, buffer, bytes, offset);
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) continue;
  return got;
}
