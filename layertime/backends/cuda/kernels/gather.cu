// Resizing, padding, cropping and mirroring. Along each axis, a table says which places an output
// reads and with what shares; see `Table` in layers/resize.py. A gradient is the same
// kernel with the tables transposed, so no two threads write the same place.

const int MOST_TABLES = 5;

struct Table {
  idx outputs, length;  // of this axis in the result, and in the source
  idx terms;            // 0 for an axis that stays as it is
  idx first;            // where its terms × outputs entries start
};

struct Tables {
  Table along[MOST_TABLES];  // from the innermost axis outwards
};

// Calls visit(place in the source, share) for each combination of the axes' terms.
template <int axis, class Visit>
INLINE void for_each_source(idx i, idx place, idx stride, wide share, const Tables& tables,
                            const int* places, const wide* shares, Visit visit) {
  if constexpr (axis == MOST_TABLES) {
    visit(place, share);
  } else {
    Table t = tables.along[axis];
    idx output = i % t.outputs;
#pragma unroll 2
    for (idx term = 0; term < (t.terms ? t.terms : 1); term++) {
      idx entry = t.first + term * t.outputs + output, from = t.terms ? places[entry] : output;
      if (t.terms && from < 0) continue;  // this output has fewer terms than some other
      for_each_source<axis + 1>(i / t.outputs, place + from * stride, stride * t.length,
                                t.terms ? share * shares[entry] : share, tables, places, shares,
                                visit);
    }
  }
}

// An output that reads nothing gets `fill`.
KERNEL gather(idx count, FIXED int lanes, const real* __restrict__ x, real* __restrict__ y,
              const int* __restrict__ places, const wide* __restrict__ shares, wide fill,
              FIXED Tables tables) {
  idx run = tables.along[0].terms ? 1 : tables.along[0].outputs;
  produce(y, count, lanes, run, [&](idx i, int n) {
    Pack sum = {};
    bool found = false;
    for_each_source<0>(i, 0, 1, 1, tables, places, shares, [&](idx place, wide share) {
      Pack v = load(x + place, n);
      EACH_LANE(k, n) sum[k] += share * v[k];
      found = true;
    });
    return found ? sum : filled(fill);
  });
}
