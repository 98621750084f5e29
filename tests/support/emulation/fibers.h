// The emulated GPU's runtime, compiled once and shared by all kernels.
#pragma once

struct Index {
  unsigned x, y, z;
};
using LaneWords = unsigned[6];

extern Index threadIdx, blockIdx, gridDim;
extern unsigned char shared_bytes[];

// Waits for the block's other live threads, and returns the sum of their votes.
int count_in_block(int vote);
// Waits for the warp's other lanes, and returns what each offered. Valid until the next exchange.
const LaneWords* exchange_in_warp(const void* own, int bytes);

// For a thread that waits for another in its own way, and for that other.
void yield();
void note_progress();

// A copy lands only when it is awaited, and poisons its target until then.
void copy_async(void* target, const void* source, int bytes = 16);
inline void copy_word_async(void* target, const void* source) { copy_async(target, source, 4); }
void commit_copies();
void land_copies(int still_pending);

float to_float(unsigned short value);
unsigned to_half2(float low, float high);
unsigned subtract2(unsigned a, unsigned b);
unsigned multiply2(unsigned a, unsigned b);
unsigned multiply_add2(unsigned a, unsigned b, unsigned c);
void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
         unsigned b1);
unsigned long long nanoseconds();

// Returns what went wrong, or null.
extern "C" const char* run_grid(void (*kernel)(const void*), const void* args, const unsigned* grid,
                                int threads, int used_shared_bytes);
