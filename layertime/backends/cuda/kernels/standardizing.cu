// Layer, group and instance normalisation, and MVN. They differ in which values form a set. The
// plain forms are in layers/normalization.py.

// What each set is divided by.
enum Spread { ROOT_OF_VARIANCE_AND_EPS, DEVIATION_AND_EPS, NO_SPREAD };

// Backward needs `unit`, the normalised values, and each set's `inverses`. `unit` may be null, as
// may the scale and the bias. y may be x.
KERNEL standardize(FIXED Sets sets, wide* parts, int launch, const real* x, real* y, real* unit,
                   wide* inverses, const real* scale, const real* bias, wide eps, FIXED int spread,
                   FIXED View view, FIXED View of_params) {
  ThreadGroup group(sets, parts, launch);
  int n = sets.lanes;
  Pack mean = group.sum([&](idx i) { return read(x, view, i, n); }), inverse = filled(1);
  EACH_LANE(k, n) mean[k] /= sets.terms;
  if (spread != NO_SPREAD) {  // A sweep of its own, since Σ x² − (Σ x)² / n could cancel.
    Pack squares = group.sum([&](idx i) {
      Pack v = read(x, view, i, n);
      EACH_LANE(k, n) v[k] = (v[k] - mean[k]) * (v[k] - mean[k]);
      return v;
    });
    EACH_LANE(k, n) {
      wide variance = squares[k] / sets.terms;
      inverse[k] = 1 / (spread == DEVIATION_AND_EPS ? sqrt(variance) + eps : sqrt(variance + eps));
    }
  }
  if (!group.has_totals()) return;
  if (group.leads() && group.slice == 0) store(inverses + group.set, inverse, group.width());
  group.for_each([&](idx i) {
    Pack v = read(x, view, i, n);
    EACH_LANE(k, n) v[k] = (v[k] - mean[k]) * inverse[k];
    if (unit) store(unit + view.at(i), v, n);
    Pack factor = scale ? read(scale, of_params, i, n) : filled(1);
    Pack offset = bias ? read(bias, of_params, i, n) : Pack{};
    EACH_LANE(k, n) v[k] = v[k] * factor[k] + offset[k];
    store(y + view.at(i), v, n);
  });
}

// Takes away the parts that would only move the mean or stretch the variance. dx may be dy.
KERNEL standardize_backward(FIXED Sets sets, wide* parts, int launch, const real* dy, real* dx,
                            const real* unit, const wide* inverses, const real* scale,
                            FIXED int spread, FIXED View view, FIXED View of_params) {
  ThreadGroup group(sets, parts, launch);
  int n = sets.lanes;
  auto dunit = [&](idx i) {
    Pack v = read(dy, view, i, n), factor = scale ? read(scale, of_params, i, n) : filled(1);
    EACH_LANE(k, n) v[k] *= factor[k];
    return v;
  };
  Pack sum = group.sum(dunit), along = {};
  if (spread != NO_SPREAD) {
    along = group.sum([&](idx i) {
      Pack v = dunit(i), normal = read(unit, view, i, n);
      EACH_LANE(k, n) v[k] *= normal[k];
      return v;
    });
  }
  if (!group.has_totals() || !group.has_set()) return;
  Pack inverse = sets.by_columns ? load(inverses + group.set, n) : filled(inverses[group.set]);
  wide share = (wide)1 / sets.terms;
  group.for_each([&](idx i) {
    Pack v = dunit(i), normal = spread == NO_SPREAD ? Pack{} : read(unit, view, i, n);
    EACH_LANE(k, n) v[k] = (v[k] - (sum[k] + normal[k] * along[k]) * share) * inverse[k];
    store(dx + view.at(i), v, n);
  });
}
