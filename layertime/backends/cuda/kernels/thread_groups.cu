// Sums and maxima over many sets of values, such as a softmax's rows. A group of threads takes each
// set. ../thread_groups.py arranges them so that neighbouring threads read neighbouring values.

struct Sets {
  idx count, terms;
  // By rows, a set's terms are neighbours and a pack holds several. By columns, neighbours belong
  // to different sets: a group takes a pack of sets, and `across` groups are interleaved.
  idx by_columns, lanes, across;
  idx threads;  // in a group: a power of two
  idx slices;   // the groups that share each set, where one would leave most of the card idle
};

// Blocks cannot wait for each other. So with several slices, the kernel is launched once for each
// reduction, which leaves its share in `parts` for the later launches, and once more to finish.
struct ThreadGroup {
  Sets sets;
  wide* parts;  // reductions × slices × sets
  int launch, reductions, rank;
  idx set, slice;

  INLINE ThreadGroup(const Sets& sets, wide* parts, int launch)
      : sets(sets), parts(parts), launch(launch), reductions(0) {
    int thread = threadIdx.x, groups = BLOCK / sets.threads;
    idx blocks = (sets.count / width() + groups - 1) / groups;
    int own = thread / (sets.across * sets.threads) * sets.across + thread % sets.across;
    rank = thread / sets.across % sets.threads;
    set = (blockIdx.x % blocks * groups + own) * width();
    slice = blockIdx.x / blocks;
  }

  INLINE int width() const { return sets.by_columns ? sets.lanes : 1; }  // sets in a pack
  INLINE bool has_set() const { return set < sets.count; }
  INLINE bool leads() const { return has_set() && rank == 0; }
  INLINE bool has_totals() const { return sets.slices == 1 || launch >= reductions; }

  // Calls visit(i) for each of this thread's packs. A `View` turns i into a place.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    if (!has_set()) return;
    idx step = sets.by_columns ? 1 : sets.lanes, all = sets.slices * sets.threads * step;
#pragma unroll 2
    for (idx term = (slice * sets.threads + rank) * step; term < sets.terms; term += all) {
      visit(sets.by_columns ? term * sets.count + set : set * sets.terms + term);
    }
  }

  // Within a warp, threads swap values through their registers. Only larger groups need memory.
  template <class Combine>
  INLINE wide together(wide value, Combine combine) const {
    const int warp = 32, span = sets.across * sets.threads;
    for (int step = sets.across; step < span && step < warp; step *= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffff, value, step));
    }
    if (span <= warp) return value;
    __shared__ wide values[BLOCK];
    values[threadIdx.x] = value;
    __syncthreads();
    int first = threadIdx.x / span * span + threadIdx.x % warp;
    value = values[first];
    for (int i = warp; i < span; i += warp) value = combine(value, values[first + i]);
    __syncthreads();  // before a later call overwrites the values
    return value;
  }

  // Combines term(i) over the set. Every thread of the block must call it, and each lane gets the
  // result of its own set.
  template <class Combine, class Term>
  INLINE Pack reduce(wide start, Combine combine, Term term) {
    int number = reductions++;
    bool sweeps = sets.slices == 1 || number == launch;
    wide* shares = parts + number * sets.slices * sets.count + set;
    Pack total = filled(start);
    if (sweeps) {
      for_each([&](idx i) {
        Pack v = term(i);
        EACH_LANE(k, sets.lanes) total[k] = combine(total[k], v[k]);
      });
    } else if (number < launch && has_set()) {
      for (idx other = rank; other < sets.slices; other += sets.threads) {
        Pack v = load(shares + other * sets.count, width());
        EACH_LANE(k, width()) total[k] = combine(total[k], v[k]);
      }
    }
    if (sets.by_columns) {
      EACH_LANE(k, sets.lanes) total[k] = together(total[k], combine);
    } else {
      EACH_LANE(k, sets.lanes) start = combine(start, total[k]);
      total = filled(together(start, combine));
    }
    if (sets.slices > 1 && sweeps && leads()) store(shares + slice * sets.count, total, width());
    return total;
  }

  template <class Term>
  INLINE Pack sum(Term term) {
    return reduce(0, [](wide a, wide b) { return a + b; }, term);
  }

  template <class Term>
  INLINE Pack maximum(Term term) {
    return reduce(-__int_as_float(0x7f800000), [](wide a, wide b) { return larger(a, b); }, term);
  }
};
