// Runs a CUDA kernel on the host. In a block with barriers, each thread is a fibre that yields.
#include <math.h>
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
typedef void* Place[5];  // for GCC's own setjmp, which takes a fraction of libc's time
static Place scheduler, fibres[THREADS];
static int reason;  // why a thread last yielded
// With a power of two between them, their tops would all compete for a few lines of the cache.
alignas(64) static char stacks[THREADS][32768 + 320];
static void (*body)(void**);
static void** arguments;

[[noreturn]] __attribute__((noinline)) static void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void yield(int why) {
  reason = why;
  if (!__builtin_setjmp(fibres[threadIdx.x])) jump(scheduler);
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
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Odd blocks run backwards, so that a missing barrier shows either way.
static inline unsigned thread_at(unsigned turn) { return blockIdx.x % 2 ? THREADS - 1 - turn : turn; }

// Runs the threads of these turns until each yields, and returns their reasons.
__attribute__((noinline)) static int resume(unsigned first, unsigned stop) {
  static unsigned turn, reasons;  // locals would not survive a jump
  turn = first, reasons = 0;
  if (__builtin_setjmp(scheduler)) reasons |= reason;
  if (turn == stop) return reasons;
  threadIdx.x = thread_at(turn++);
  jump(fibres[threadIdx.x]);
}

// The first thread has met no barrier, so no other may, and they need no fibres.
__attribute__((noinline)) static int run_the_others() {
  if (__builtin_setjmp(scheduler)) return FINISHED | reason;
  for (unsigned turn = 1; turn < THREADS; turn++) {
    threadIdx.x = thread_at(turn);
    body(arguments);
  }
  return FINISHED;
}

// Returns the states in which its threads have stopped.
static int run_block() {
  int states = resume(0, 1);
  if (states == FINISHED) return run_the_others();
  states |= resume(1, THREADS);
  while (states == AT_BARRIER) states = resume(0, THREADS);
  return states;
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
