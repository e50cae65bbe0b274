// An array seen through strides, as NumPy sees it. A kernel counts through its values with one
// index, and each array's view turns that into a place. A stride of 0 repeats a value.

const int MOST_AXES = 6;

struct View {
  idx rank;  // 0 for an array that is absent
  idx run;   // packs that divide it hold aligned neighbours, or one value repeated
  idx size[MOST_AXES], stride[MOST_AXES];  // from the innermost axis outwards

  INLINE idx at(idx i) const {
    idx place = 0;
#pragma unroll
    for (int axis = 0; axis < MOST_AXES; axis++) {
      if (axis + 1 >= rank) return place + i * stride[axis];
      place += i % size[axis] * stride[axis];
      i /= size[axis];
    }
    return place;
  }
};

// The n values from index i on, in one access if the view allows it.
INLINE Pack read(const real* values, const View& view, idx i, int n) {
  if (!view.rank) return Pack{};
  if (view.run % n == 0) {
    const real* first = values + view.at(i);
    return view.stride[0] ? load(first, n) : filled(*first);
  }
  Pack found;
  EACH_LANE(k, n) found[k] = values[view.at(i + k)];
  return found;
}
