// Images in either layout, and a window sliding over them.
//
// A blob of images is seen as outer × height × width × inner. In N, C, H, W order, inner is 1.
// Channels-last, it is the number of channels, and a pack holds several channels of one pixel.

// Maps have three axes here. A 2-D map is one frame, and a 1-D map is one row of it; the compiler
// then drops what concerns the other axes.
struct Axis {
  int size, outputs, kernel, stride, pad, dilation;

  INLINE int under(int output, int tap) const { return output * stride - pad + tap * dilation; }
  INLINE bool holds(int place) const { return place >= 0 && place < size; }
};

struct Window {
  Axis frames, rows, columns;

  INLINE idx inputs() const { return (idx)frames.size * rows.size * columns.size; }
  INLINE idx outputs() const { return (idx)frames.outputs * rows.outputs * columns.outputs; }
  INLINE int taps() const { return frames.kernel * rows.kernel * columns.kernel; }
};

struct Place {
  int frame, row, column;
};

INLINE Place place_of(idx position, int frames, int rows, int columns) {
  int column = position % columns;
  if (frames == 1) return {0, (int)(position / columns), column};
  return {(int)(position / columns / rows), (int)(position / columns % rows), column};
}

INLINE Place output_place(idx output, const Window& w) {
  return place_of(output, w.frames.outputs, w.rows.outputs, w.columns.outputs);
}

// In both layouts, map = image × channels + channel, and position counts through one map.
struct Pixel {
  idx map, position;
};

INLINE Pixel pixel_at(idx i, idx pixels, idx inner) {
  return {i / (pixels * inner) * inner + i % inner, i / inner % pixels};
}

// A map's pixels lie `inner` apart from here on.
INLINE idx start_of(idx map, idx pixels, idx inner) {
  return map / inner * pixels * inner + map % inner;
}

// The input position that one tap of an output's window reads, or -1 in the padding.
INLINE idx position_under(Place out, Place tap, const Window& w) {
  int frame = w.frames.under(out.frame, tap.frame), row = w.rows.under(out.row, tap.row);
  int column = w.columns.under(out.column, tap.column);
  bool inside = w.frames.holds(frame) && w.rows.holds(row) && w.columns.holds(column);
  return inside ? ((idx)frame * w.rows.size + row) * w.columns.size + column : -1;
}

INLINE idx position_under(idx output, int tap, const Window& w) {
  Place within = place_of(tap, w.frames.kernel, w.rows.kernel, w.columns.kernel);
  return position_under(output_place(output, w), within, w);
}

// Calls visit(tap, input position) for each tap of an output's window that is not in the padding.
template <class Visit>
INLINE void for_each_tap(idx output, const Window& w, Visit visit) {
  Place out = output_place(output, w);
  for (int f = 0; f < w.frames.kernel; f++) {
    for (int i = 0; i < w.rows.kernel; i++) {
      for (int j = 0; j < w.columns.kernel; j++) {
        idx from = position_under(out, {f, i, j}, w);
        if (from >= 0) visit((f * w.rows.kernel + i) * w.columns.kernel + j, from);
      }
    }
  }
}

// Along one axis, calls visit(tap, output) for each window that reads a place of the input.
// The loops have fixed lengths, so that they unroll.
template <class Visit>
INLINE void readers_along(int place, const Axis& a, Visit visit) {
  place += a.pad;
  // Without dilation, go back from the last window that starts at or before the place.
  int last = place / a.stride < a.outputs ? place / a.stride : a.outputs - 1;
  int windows = (a.kernel + a.stride - 1) / a.stride;
  int turns = a.dilation > 1 ? a.kernel : windows < a.outputs ? windows : a.outputs;
  for (int turn = 0; turn < turns; turn++) {
    int output = last - turn, tap = place - output * a.stride;
    if (a.dilation > 1) {  // Try each tap.
      int start = place - turn * a.dilation;
      tap = turn;
      output = start % a.stride == 0 ? start / a.stride : -1;
    }
    if (output >= 0 && output < a.outputs && tap < a.kernel) visit(tap, output);
  }
}

// Calls visit(tap, output position) for each window that reads an input position.
template <class Visit>
INLINE void for_each_reader(idx input, const Window& w, Visit visit) {
  Place in = place_of(input, w.frames.size, w.rows.size, w.columns.size);
  readers_along(in.frame, w.frames, [&](int f, int frame) {
    readers_along(in.row, w.rows, [&](int i, int row) {
      readers_along(in.column, w.columns, [&](int j, int column) {
        visit((f * w.rows.kernel + i) * w.columns.kernel + j,
              ((idx)frame * w.rows.outputs + row) * w.columns.outputs + column);
      });
    });
  });
}

// Where element i of a channels-last blob would lie in N, C, H, W order.
INLINE idx in_caffe_order(idx i, idx pixels, idx inner) {
  Pixel pixel = pixel_at(i, pixels, inner);
  return pixel.map * pixels + pixel.position;
}
