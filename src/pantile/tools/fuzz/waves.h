// What the HIP C++ for gfx1100 needs of its compiler and its chip, for g++. Each thread of a block is a coroutine.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

namespace host {
const int LANES = 32, MOST = 1024, STACK = 1 << 20;
int thread, threads, block, blocks, running;
ucontext_t contexts[MOST], home;
bool ended[MOST];
void (*kernel)();

struct Meeting { int arrived, round; } meetings[MOST / LANES + 1];

void meet(Meeting& meeting, int count) {
  int round = meeting.round;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (meeting.round == round) swapcontext(&contexts[thread], &home);
}

void meet_warp() { meet(meetings[thread / LANES], LANES); }

// Gives what each lane of the warp passed. Two tables take turns, so that one meeting is enough.
template <class T> const T* share(T value) {
  static T tables[2][MOST];
  T* table = tables[meetings[thread / LANES].round % 2];
  table[thread] = value;
  meet_warp();
  return table + thread / LANES * LANES;
}

// Lane l holds row l % 16 of a and column l % 16 of b. Its i-th sum is in row 2 i + l / 16 of that column.
template <class Operand, class Sums, class Read> Sums mma(Operand a, Operand b, Sums c, Read element) {
  const Operand* rows = share(a);
  for (int i = 0; i < 8; ++i)
    for (int k = 0; k < 16; ++k) c[i] += element(rows[2 * i + thread % LANES / 16], k) * element(b, k);
  return c;
}

template <class T, class Change> T update(T* at, Change change) { T old = *at; *at = change(old); return old; }

void enter() { kernel(); ended[thread] = true; --running; }

void launch(void (*body)(), int grid, int size) {
  kernel = body, blocks = grid, threads = size;
  char* stacks = (char*)malloc((size_t)STACK * threads);
  for (block = 0; block < blocks; ++block) {
    for (thread = 0; thread < threads; ++thread) {
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack = {stacks + (size_t)STACK * thread, 0, STACK};
      contexts[thread].uc_link = &home;
      makecontext(&contexts[thread], enter, 0);
      ended[thread] = false;
    }
    for (running = threads; running;)
      for (thread = 0; thread < threads; ++thread)
        if (!ended[thread]) swapcontext(&home, &contexts[thread]);
  }
}

char* memory;

void map(const char* path) {
  int file = open(path, O_RDWR);
  memory = (char*)mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

struct At {
  long offset;
  template <class T> operator T*() { return (T*)(memory + offset); }
};
}  // namespace host

#define __builtin_amdgcn_workitem_id_x() host::thread
#define __builtin_amdgcn_workgroup_id_x() host::block
#define __builtin_amdgcn_grid_size_x() (host::blocks * host::threads)
#define __builtin_amdgcn_readfirstlane(x) (x)
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_s_barrier() host::meet(host::meetings[host::MOST / host::LANES], host::threads)
#define __builtin_amdgcn_wave_barrier() host::meet_warp()
#define __builtin_amdgcn_ds_bpermute(at, x) host::share<unsigned>(x)[(at) / 4]
#define __builtin_amdgcn_ds_swizzle(x, how) host::share<unsigned>(x)[host::thread % host::LANES ^ (how) >> 10]
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_nontemporal_load(at) (*(at))
#define __builtin_nontemporal_store(x, at) (*(at) = (x))

#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) \
  host::mma(a, b, c, [](const auto& x, int k) { return (float)x[k]; })
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) \
  host::mma(a, b, c, [](const auto& x, int k) { return __builtin_bit_cast(float, (unsigned)x[k] << 16); })
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(a_signed, a, b_signed, b, c, saturates) \
  host::mma(a, b, c, [](const auto& x, int k) { return (signed char)(x[k / 4] >> k % 4 * 8); })

#define __hip_atomic_load(at, ...) (*(at))
#define __hip_atomic_compare_exchange_strong(at, old, x, ...) __atomic_compare_exchange_n(at, old, x, false, 0, 0)
#define __hip_atomic_exchange(at, x, ...) host::update(at, [&](auto) { return x; })
#define __hip_atomic_fetch_max(at, x, ...) host::update(at, [&](auto old) { return old > x ? old : x; })
#define __hip_atomic_fetch_min(at, x, ...) host::update(at, [&](auto old) { return old < x ? old : x; })
#define __hip_atomic_fetch_and(at, x, ...) __atomic_fetch_and(at, x, 0)
#define __hip_atomic_fetch_or(at, x, ...) __atomic_fetch_or(at, x, 0)
#define __hip_atomic_fetch_xor(at, x, ...) __atomic_fetch_xor(at, x, 0)
template <class T> T __hip_atomic_fetch_add(T* at, T x, ...) { return __atomic_fetch_add(at, x, 0); }
float __hip_atomic_fetch_add(float* at, float x, ...) { return host::update(at, [&](float old) { return old + x; }); }

unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 32; i += 8) word |= (unsigned)(bytes >> 8 * (selector >> i & 7) & 255) << i;
  return word;
}
