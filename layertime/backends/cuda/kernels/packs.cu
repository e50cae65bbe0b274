// A memory-bound kernel is only as fast as the bytes that it has in flight, so each thread moves a
// pack of 16 bytes in one instruction. Such an access faults unless it is aligned. The launcher
// therefore gives a kernel its parameter `lanes`: LANES if every array is aligned, and otherwise 1.

const int LANES = 16 / sizeof(real);

// Up to LANES neighbouring values, in registers.
template <class T>
struct Values {
  T lane[LANES];
  INLINE T& operator[](int k) { return lane[k]; }
};
typedef Values<wide> Pack;

#define EACH_LANE(k, n) _Pragma("unroll") for (int k = 0; k < (n); k++)

// LANES neighbouring values, in memory.
template <class T>
struct alignas(LANES * sizeof(T) < 16 ? LANES * sizeof(T) : 16) Vector {
  T lane[LANES];
};

template <class T>
INLINE Vector<T>* vector_at(const T* place) {
  return (Vector<T>*)__builtin_assume_aligned(place, alignof(Vector<T>));
}

// Here and below, n is LANES or 1.
template <class Value = wide, class T>
INLINE Values<Value> load(const T* from, int n) {
  Values<Value> values;
  if (n == 1) {
    values[0] = *from;
  } else {
    Vector<T> stored = *vector_at(from);
    EACH_LANE(k, LANES) values[k] = stored.lane[k];
  }
  return values;
}

template <class T, class Value>
INLINE void store(T* to, Values<Value> values, int n) {
  if (n == 1) {
    *to = values[0];
  } else {
    Vector<T> stored;
    EACH_LANE(k, LANES) stored.lane[k] = values[k];
    *vector_at(to) = stored;
  }
}

INLINE Pack filled(wide value) {
  Pack values;
  EACH_LANE(k, LANES) values[k] = value;
  return values;
}

INLINE void add(Pack& sum, Pack term, int n) { EACH_LANE(k, n) sum[k] += term[k]; }

// Calls visit(i, n) for the n values from i on: whole packs, and then any odd values one by one.
template <class Visit>
INLINE void for_each_pack(idx count, int lanes, Visit visit) {
  FOR_EACH(pack, count / lanes) visit(pack * lanes, lanes);
  FOR_EACH(odd, count % lanes) visit(count - 1 - odd, 1);
}

// The pack that compute(i, n) gives, where that can only take values from within one row of
// `run`. If packs would straddle rows, it is asked for each value in turn.
template <class Compute>
INLINE auto within_runs(idx i, int n, idx run, Compute compute) {
  if (run % n == 0) return compute(i, n);
  decltype(compute(i, n)) values;
  EACH_LANE(k, n) values[k] = compute(i + k, 1)[0];
  return values;
}

// Fills `out` a pack at a time, whether or not the inputs can be read that way.
template <class T, class Compute>
INLINE void produce(T* out, idx count, int lanes, idx run, Compute compute) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    store(out + i, within_runs(i, n, run, compute), n);
  });
}
