// Runs a CUDA kernel on the host. In a block with barriers, each thread is a fibre that yields.
#include <math.h>
#include <setjmp.h>
#include <stddef.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static

static struct { unsigned x; } blockIdx, threadIdx, gridDim;
static inline float rsqrt(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
static inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
// Fibres take turns, so these need no lock.
static inline void atomicAdd(unsigned* to, unsigned value) { *to += value; }
static inline void atomicMax(unsigned* to, unsigned value) { *to = value > *to ? value : *to; }

namespace host {
const unsigned THREADS = 256;
enum { FINISHED = 1, AT_BARRIER = 2, MISALIGNED = 4 };
static jmp_buf scheduler, fibres[THREADS];
static char stacks[THREADS][32768];
static void (*body)(void**);
static void** arguments;

__attribute__((noinline)) static void yield(int why) {
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, why);
}

static void fibre() {
  for (;;) {
    yield(FINISHED);
    body(arguments);
  }
}

__attribute__((noinline)) static void start(unsigned thread) {
  static ucontext_t context;
  threadIdx.x = thread;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = sizeof stacks[thread];
  makecontext(&context, fibre, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) static int resume(unsigned thread) {
  threadIdx.x = thread;
  switch (_setjmp(scheduler)) {
    case 0: _longjmp(fibres[threadIdx.x], 1);
    case FINISHED: return FINISHED;
    case AT_BARRIER: return AT_BARRIER;
    default: return MISALIGNED;
  }
}

// Odd blocks run backwards, so that a missing barrier shows either way.
static inline unsigned thread_at(unsigned turn) { return blockIdx.x % 2 ? THREADS - 1 - turn : turn; }

// The first thread has met no barrier, so no other may, and they need no fibres.
__attribute__((noinline)) static int run_the_others() {
  switch (_setjmp(scheduler)) {
    case 0: break;
    case AT_BARRIER: return FINISHED | AT_BARRIER;
    default: return MISALIGNED;
  }
  for (unsigned turn = 1; turn < THREADS; turn++) {
    threadIdx.x = thread_at(turn);
    body(arguments);
  }
  return FINISHED;
}

// Returns the states in which its threads have stopped.
static int run_block() {
  int states = resume(thread_at(0));
  if (states == FINISHED) return run_the_others();
  for (;;) {
    for (unsigned turn = 1; turn < THREADS; turn++) states |= resume(thread_at(turn));
    if (states != AT_BARRIER) return states;
    states = resume(thread_at(0));
  }
}

// A card stops a kernel whose vector access is not aligned to its size.
static inline void* aligned(const void* place, size_t bytes) {
  if ((size_t)place % bytes) yield(MISALIGNED);
  return (void*)place;
}

// Returns what would have stopped or hung a real card, or null.
static const char* launch(void (*kernel)(void**), unsigned blocks, void** values) {
  static bool started;
  for (unsigned thread = 0; !started && thread < THREADS; thread++) start(thread);
  started = true;
  body = kernel, arguments = values, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    if (int states = run_block(); states != FINISHED) {
      started = false;
      return states & MISALIGNED ? "misaligned address" : "only some threads reach a barrier";
    }
  }
  return nullptr;
}

template <class... A, size_t... I>
void unpack(void (*kernel)(A...), void** values, std::index_sequence<I...>) {
  kernel(*(A*)values[I]...);
}
template <class... A>
void call(void (*kernel)(A...), void** values) {
  unpack(kernel, values, std::index_sequence_for<A...>{});
}
}  // namespace host

#define __syncthreads() host::yield(host::AT_BARRIER)
// Unlike a card, this needs the whole block to take part. Two rows of slots serve in turn, so that
// one barrier is enough.
template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  static T slots[2][host::THREADS];
  static int turns[host::THREADS];
  int turn = turns[threadIdx.x] ^= 1;
  slots[turn][threadIdx.x] = value;
  __syncthreads();
  return slots[turn][threadIdx.x ^ mask % 32];
}

#define __builtin_assume_aligned host::aligned
#define EXPORT(kernel)                                                                     \
  extern "C" const char* launch_##kernel(unsigned blocks, void** values) {                 \
    return host::launch([](void** v) { host::call(kernels::kernel, v); }, blocks, values); \
  }
