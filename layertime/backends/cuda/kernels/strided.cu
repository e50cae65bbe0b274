// One operation on up to three arrays that broadcast, either value for value or summed over some
// axes. The plain forms are in layers/broadcasting.py, arithmetic.py and shaping.py.

enum Operation {
  COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, RAISE, LARGER, SMALLER, MULTIPLY_ADD, NEGATE, MAGNITUDE,
  SQUARED, TIMES_SIGN, TIMES_DIRECTION, BY_DIVISOR, BY_BASE, BY_EXPONENT, IF_AT_LEAST, IF_BELOW
};

INLINE wide result_of(int operation, wide a, wide b, wide c) {
  switch (operation) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case RAISE: return pow(a, b);
    case LARGER: return larger(a, b);
    case SMALLER: return -larger(-a, -b);
    case MULTIPLY_ADD: return a * b + c;
    case NEGATE: return -a;
    case MAGNITUDE: return fabs(a);
    case SQUARED: return a * a;
    // Gradients, in which a is dy.
    case TIMES_SIGN: return a * ((b > 0) - (b < 0));
    case TIMES_DIRECTION: return b * (a / (c > 0 ? c : 1));  // c is the length of the b's
    case BY_DIVISOR: return a * (b / c) / -c;                // c² could overflow
    case BY_BASE: return a * c * pow(b, c - (c != 0));       // b⁰ is flat, even at b = 0
    case BY_EXPONENT: return b > 0 ? a * pow(b, c) * log(b) : 0;
    case IF_AT_LEAST: return b >= c ? a : 0;
    case IF_BELOW: return b < c ? a : 0;
    default: return a;
  }
}

INLINE Pack results_of(int operation, Pack a, Pack b, Pack c, int n) {
  EACH_LANE(k, n) a[k] = result_of(operation, a[k], b[k], c[k]);
  return a;
}

// The index follows `out`, which may be an operand that lies as it does.
KERNEL map_values(idx count, FIXED int lanes, real* out, const real* a, const real* b,
                  const real* c, wide factor, FIXED int operation, FIXED View of_a,
                  FIXED View of_b, FIXED View of_c) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = read(a, of_a, i, n);
    v = results_of(operation, v, read(b, of_b, i, n), read(c, of_c, i, n), n);
    EACH_LANE(k, n) v[k] *= factor;
    store(out + i, v, n);
  });
}

enum Reduction { SUM, ROOT_OF_SUM, MAXIMUM, AVERAGE };

KERNEL reduce_values(FIXED Sets sets, wide* parts, int launch, real* out, const real* a,
                     const real* b, const real* c, wide factor, FIXED int operation,
                     FIXED View of_a, FIXED View of_b, FIXED View of_c, FIXED int reduction,
                     FIXED View of_out) {
  ThreadGroup group(sets, parts, launch);
  int n = sets.lanes;
  auto term = [&](idx i) {
    return results_of(operation, read(a, of_a, i, n), read(b, of_b, i, n), read(c, of_c, i, n), n);
  };
  Pack total = reduction == MAXIMUM ? group.maximum(term) : group.sum(term);
  if (!group.has_totals() || !group.leads()) return;
  EACH_LANE(k, group.width()) {
    if (reduction == AVERAGE) total[k] /= sets.terms;
    out[of_out.at(group.set + k)] = factor * (reduction == ROOT_OF_SUM ? sqrt(total[k]) : total[k]);
  }
}

// The gradient of a maximum or a minimum, which equal ones share. dx lies as x does.
KERNEL share_among_extremes(FIXED Sets sets, wide* parts, int launch, const real* x, const real* y,
                            const real* dy, real* dx, FIXED View of_x, FIXED View of_y) {
  ThreadGroup group(sets, parts, launch);
  int n = sets.lanes;
  auto wins = [&](idx i) {
    Pack v = read(x, of_x, i, n), extreme = read(y, of_y, i, n);
    EACH_LANE(k, n) v[k] = v[k] == extreme[k];
    return v;
  };
  Pack winners = group.sum(wins);
  if (!group.has_totals()) return;
  group.for_each([&](idx i) {
    Pack v = wins(i), gradient = read(dy, of_y, i, n);
    EACH_LANE(k, n) v[k] *= gradient[k] / winners[k];
    store(dx + of_x.at(i), v, n);
  });
}

// Where a copy changes the innermost axis, either its reads or its writes would be scattered. So
// a block reads a tile along its rows into shared memory, and writes it along its columns.
// The views give the start of each matrix, which is rows × columns in `from`.
KERNEL transpose_tiles(const real* __restrict__ from, real* __restrict__ to, FIXED View of_from,
                       FIXED View of_to, FIXED idx rows, FIXED idx columns, FIXED idx from_pitch,
                       FIXED idx to_pitch) {
  const int side = 32;
  __shared__ wide tile[side][side + 1];  // the odd length spreads a column over all the banks
  idx across = (columns + side - 1) / side, down = (rows + side - 1) / side;
  idx matrix = blockIdx.x / (across * down);
  idx top = blockIdx.x / across % down * side, left = blockIdx.x % across * side;
  from += of_from.at(matrix) + top * from_pitch + left;
  to += of_to.at(matrix) + left * to_pitch + top;
  int own = threadIdx.x % side;
  for (int row = threadIdx.x / side; row < side; row += BLOCK / side) {
    if (top + row < rows && left + own < columns) tile[row][own] = from[row * from_pitch + own];
  }
  __syncthreads();
  for (int column = threadIdx.x / side; column < side; column += BLOCK / side) {
    bool inside = top + own < rows && left + column < columns;
    if (inside) to[column * to_pitch + own] = tile[own][column];
  }
}
