// Runs a kernel's tasks on torch's OpenMP threads, compiled once for each vector width.
#pragma once

#include <algorithm>
#include <numeric>

#include "math/scalar.h"
#include "registry.h"

// Vectorises the next loop. GCC's `omp simd` gives up on a loop that holds a struct.
#ifdef __clang__
#define QNORM_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define QNORM_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace qnorm::cpu {

enum class VectorUnit { kBaseline, kAvx2, kAvx512 };

inline const char* name_of(VectorUnit unit) {
  return unit == VectorUnit::kAvx512 ? "AVX-512" : unit == VectorUnit::kAvx2 ? "AVX2" : "baseline";
}

inline VectorUnit vector_unit() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return VectorUnit::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return VectorUnit::kAvx2;
#endif
  return VectorUnit::kBaseline;
}

// `flatten` inlines the task, so all of it is compiled for the wrapper's instruction set.
#ifdef __x86_64__
template <class Task>
__attribute__((flatten, target("avx512f,avx512dq,avx512vl,fma"))) void run_avx512(const Task& task,
                                                                                  int64_t index) {
  task(index);
}

template <class Task>
__attribute__((flatten, target("avx2,fma"))) void run_avx2(const Task& task, int64_t index) {
  task(index);
}
#endif

template <class Task>
void run_vectorised([[maybe_unused]] VectorUnit unit, const Task& task, int64_t index) {
#ifdef __x86_64__
  if (unit == VectorUnit::kAvx512) return run_avx512(task, index);
  if (unit == VectorUnit::kAvx2) return run_avx2(task, index);
#endif
  task(index);
}

// Waking other threads costs more than this many elements do.
constexpr int64_t kSerialElements = 1 << 14;

template <class Task>
void parallel_for(int64_t tasks, [[maybe_unused]] int64_t elements,
                  [[maybe_unused]] const Context& context, const Task& task) {
  const VectorUnit unit = vector_unit();
#pragma omp parallel for schedule(static) \
    num_threads(context.threads) if (elements > kSerialElements)
  for (int64_t index = 0; index < tasks; ++index) run_vectorised(unit, task, index);
}

template <class Task>
void for_each_tile(const Shape& shape, const Context& context, const Task& task) {
  parallel_for(shape.tiles(), shape.rows() * shape.size, context,
               [&](int64_t index) { task(shape.tile(uint32_t(index))); });
}

template <class Term>
auto tile_sum(const Tile& tile, const Term& term) {
  constexpr int kLanes = 32;  // several vectors, so that no addition waits for the last one
  decltype(term(0)) lanes[kLanes] = {};
  const int whole = tile.count - tile.count % kLanes;
  for (int start = 0; start < whole; start += kLanes) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) lanes[i] += term(start + i);
  }
  for (int i = whole; i < tile.count; ++i) lanes[i - whole] += term(i);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// The sum of what an earlier loop wrote for each tile of a row.
inline double row_sum(const double* by_tile, const Shape& shape, int64_t row) {
  const double* first = by_tile + row * shape.row_tiles();
  return std::accumulate(first, first + shape.row_tiles(), 0.0);
}

}  // namespace qnorm::cpu
