// Softmax, its logarithm and its loss. The plain forms are in layers/normalization.py and
// layers/loss.py. A group sweeps its set several times, and a short set is then still in the cache.

KERNEL softmax(FIXED Sets sets, wide* parts, int launch, const real* x, real* y, FIXED View view,
               FIXED int logarithm) {
  ThreadGroup group(sets, parts, launch);
  int n = sets.lanes;
  Pack top = group.maximum([&](idx i) { return read(x, view, i, n); });
  Pack sum = group.sum([&](idx i) {
    Pack v = read(x, view, i, n);
    EACH_LANE(k, n) v[k] = exp(v[k] - top[k]);
    return v;
  });
  if (!group.has_totals()) return;
  EACH_LANE(k, n) sum[k] = logarithm ? log(sum[k]) : 1 / sum[k];
  group.for_each([&](idx i) {
    Pack v = read(x, view, i, n);
    EACH_LANE(k, n) v[k] = logarithm ? v[k] - top[k] - sum[k] : exp(v[k] - top[k]) * sum[k];
    store(y + view.at(i), v, n);
  });
}

KERNEL softmax_backward(FIXED Sets sets, wide* parts, int launch, const real* y, const real* dy,
                        real* dx, FIXED View view, FIXED int logarithm) {
  ThreadGroup group(sets, parts, launch);
  int n = sets.lanes;
  Pack along = group.sum([&](idx i) {
    Pack v = read(dy, view, i, n), weight = logarithm ? filled(1) : read(y, view, i, n);
    EACH_LANE(k, n) v[k] *= weight[k];
    return v;
  });
  if (!group.has_totals()) return;
  group.for_each([&](idx i) {
    Pack v = read(dy, view, i, n), out = read(y, view, i, n);
    EACH_LANE(k, n) v[k] = logarithm ? v[k] - exp(out[k]) * along[k] : out[k] * (v[k] - along[k]);
    store(dx + view.at(i), v, n);
  });
}

// The loss sees its blob as outer × classes × inner.

// An item's class, or -1 if it is ignored or out of range.
INLINE int class_of(const real* labels, idx item, int classes, int ignored) {
  int label = (wide)labels[item];
  return label == ignored || label < 0 || label >= classes ? -1 : label;
}

// Each block leaves its share of the loss, and of the count of items that took part.
KERNEL log_loss_parts(const real* p, const real* labels, wide* losses, wide* counts, idx items,
                      int classes, FIXED idx inner, int ignored, wide least) {
  wide loss = 0, count = 0;
  FOR_EACH(item, items) {
    int label = class_of(labels, item, classes, ignored);
    if (label < 0) continue;
    wide chance = p[(item / inner * classes + label) * inner + item % inner];
    loss -= log(chance < least ? least : chance);
    count += 1;
  }
  loss = block_sum(loss);
  count = block_sum(count);
  if (threadIdx.x == 0) {
    losses[blockIdx.x] = loss;
    counts[blockIdx.x] = count;
  }
}

// One block, for at most BLOCK parts. A `divisor` of 0 stands for the count of items.
KERNEL log_loss(const wide* losses, const wide* counts, real* loss, wide* normalizer, int parts,
                wide divisor) {
  wide sum = block_sum((int)threadIdx.x < parts ? losses[threadIdx.x] : 0);
  wide count = block_sum((int)threadIdx.x < parts ? counts[threadIdx.x] : 0);
  if (threadIdx.x == 0) {
    normalizer[0] = divisor > 0 ? divisor : fmax(count, (wide)1);
    loss[0] = sum / normalizer[0];
  }
}

KERNEL softmax_loss_backward(idx count, FIXED int lanes, const real* p, const real* labels,
                             const real* weight, const wide* normalizer, real* dx,
                             FIXED int classes, FIXED idx inner, int ignored) {
  wide gain = (wide)weight[0] / normalizer[0];
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(p + i, n);
    EACH_LANE(k, n) {
      idx map = (i + k) / inner;
      int label = class_of(labels, map / classes * inner + (i + k) % inner, classes, ignored);
      v[k] = label < 0 ? 0 : (v[k] - (label == map % classes)) * gain;
    }
    store(dx + i, v, n);
  });
}
