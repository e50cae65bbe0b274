// Sums and maxima over many sets of values, such as a softmax's rows. A team of threads takes each
// set. ../teams.py arranges them so that neighbouring threads read neighbouring values.

struct Sets {
  idx count, terms;
  // By rows, a set's terms are neighbours and a pack holds several. By columns, neighbours belong
  // to different sets: a team takes a pack of sets, and `across` teams are interleaved.
  idx by_columns, lanes, across;
  idx team;    // its threads: a power of two
  idx slices;  // the teams that share each set, where one would leave most of the card idle
};

// Blocks cannot wait for each other. So with several slices, the kernel is launched once for each
// fold, which leaves its share in `parts` for the later launches, and then once more to finish.
struct Team {
  Sets sets;
  wide* parts;  // folds × slices × sets
  int launch, folds, rank;
  idx set, slice;

  INLINE Team(const Sets& sets, wide* parts, int launch)
      : sets(sets), parts(parts), launch(launch), folds(0) {
    int thread = threadIdx.x, teams = BLOCK / sets.team;
    idx blocks = (sets.count / width() + teams - 1) / teams;
    int own = thread / (sets.across * sets.team) * sets.across + thread % sets.across;
    rank = thread / sets.across % sets.team;
    set = (blockIdx.x % blocks * teams + own) * width();
    slice = blockIdx.x / blocks;
  }

  INLINE int width() const { return sets.by_columns ? sets.lanes : 1; }  // sets in a pack
  INLINE bool has_set() const { return set < sets.count; }
  INLINE bool leads() const { return has_set() && rank == 0; }
  INLINE bool has_totals() const { return sets.slices == 1 || launch >= folds; }

  // Calls visit(i) for each of this thread's packs. A `View` turns i into a place.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    if (!has_set()) return;
    idx step = sets.by_columns ? 1 : sets.lanes, all = sets.slices * sets.team * step;
#pragma unroll 2
    for (idx term = (slice * sets.team + rank) * step; term < sets.terms; term += all) {
      visit(sets.by_columns ? term * sets.count + set : set * sets.terms + term);
    }
  }

  // Within a warp, threads swap values through their registers. Only larger teams need memory.
  template <class Combine>
  INLINE wide together(wide value, Combine combine) const {
    const int warp = 32, span = sets.across * sets.team;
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
  INLINE Pack fold(wide start, Combine combine, Term term) {
    int number = folds++;
    bool sweeps = sets.slices == 1 || number == launch;
    wide* shares = parts + number * sets.slices * sets.count + set;
    Pack total = filled(start);
    if (sweeps) {
      for_each([&](idx i) {
        Pack v = term(i);
        EACH_LANE(k, sets.lanes) total[k] = combine(total[k], v[k]);
      });
    } else if (number < launch && has_set()) {
      for (idx other = rank; other < sets.slices; other += sets.team) {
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
    return fold(0, [](wide a, wide b) { return a + b; }, term);
  }

  template <class Term>
  INLINE Pack maximum(Term term) {
    return fold(-__int_as_float(0x7f800000), [](wide a, wide b) { return larger(a, b); }, term);
  }
};
