nanobind_add_module(_store NB_STATIC NOMINSIZE
  fetch.cpp files.cpp lease.cpp medium.cpp module.cpp pool.cpp replay.cpp server.cpp store.cpp)
target_include_directories(_store PRIVATE "${PROJECT_SOURCE_DIR}/src/headrace/experts")
target_compile_options(_store PRIVATE -O2 -Wall -Wextra)
target_link_libraries(_store PRIVATE Threads::Threads)
install(TARGETS _store LIBRARY DESTINATION headrace/experts)
