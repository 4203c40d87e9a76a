// A block of tiles is transformed, multiplied by the transformed filters in one GEMM for each
// position, and transformed back. F(2, 3) does 4/9 of the direct multiplications with a pack of
// 16/9 the size, and F(4, 3) a quarter of them with a pack of four times the size.
//
// The transforms spread a NaN or an infinity over its whole tile, and can overflow where the direct
// sum would not. So a tile that comes out with either is computed again, directly.
#include "kernels/conv/backends/winograd.h"

#include <array>
#include <utility>

#include "core/threads.h"
#include "kernels/gemm/batching.h"
#include "microkernels/winograd_table.h"

namespace kernelserve::convolution {
namespace {

constexpr Index kTaps = 3, kLargestTile = 4, kLargestSide = kLargestTile + kTaps - 1;
constexpr Index kTilePixels = kLargestTile * kLargestTile;
constexpr Index kFloat = sizeof(float);
// The tiles of a block. More would not stay in the L2 cache, and fewer would wait for the filters.
constexpr Index kMostTiles = 32, kLeastTiles = 12;
// So many pixels of a line go through the epilogue at once, while they are in the L1 cache.
constexpr Index kRunPixels = 16;

// What each tap counts for at each position along one axis: Lavin and Gray's G.
using FilterTransform = std::array<std::array<double, kTaps>, kLargestSide>;

FilterTransform filter_transform(Index tile) {
  const std::vector<double> points =
      tile == 2
          ? std::vector<double>{0, 1, -1}
          : std::vector<double>{0, kWinogradNear, -kWinogradNear, kWinogradFar, -kWinogradFar};
  FilterTransform transform{};
  auto row = transform.begin();
  for (const double point : points) {
    double divisor = 1;
    for (const double other : points) divisor *= other == point ? 1 : point - other;
    *row++ = {1 / divisor, point / divisor, point * point / divisor};
  }
  *row = {0, 0, 1};  // at infinity
  return transform;
}

// A matrix for each position, each of one panel. `tiles` are those of one image.
Panels panels_for(const ConvolutionShape& shape, Index positions, Index tiles) {
  constexpr DType kReal = DType::float32;
  // Our GEMM prefetches a cache line of each row of filters for every 6 rows that it multiplies,
  // so with few tiles it keeps ahead only of a narrow panel.
  const Index wanted = microkernel_takes_all_rows() && tiles <= 18 ? 32 : 0;
  const Index width =
      select_gemm({kReal, kReal, kReal, shape.inputs, shape.outputs, wanted}).packed->panel.width;
  return {kReal, {kReal, {width, 1}, positions}, shape.inputs, width, width};
}

class Winograd final : public Kernel {
 public:
  Winograd(const ConvolutionShape& shape, const Epilogue& epilogue, Index tile, KernelPtr direct)
      : shape_(shape),
        epilogue_(epilogue),
        direct_(std::move(direct)),
        tile_(tile),
        side_(tile + kTaps - 1),
        down_(ceil_div(shape.window.rows.out, tile)),
        across_(ceil_div(shape.window.columns.out, tile)),
        transforms_(tile == 2 ? microkernels().windows->winograd->two
                              : microkernels().windows->winograd->four),
        panels_(panels_for(shape, positions(), down_ * across_)),
        slices_(ceil_div(shape.outputs, panels_.width())),
        zeros_(shape.inputs) {
    const Index blocks = blocks_for(tiles());
    panels_.support(tiles() / blocks);
    panels_.support(ceil_div(tiles(), blocks));
    name_ = "kernelserve:winograd_f" + std::to_string(tile) + "+" + panels_.name(tiles() / blocks);
  }

  void prepare(const Arguments& arguments) const override {
    if (!kept_pack(arguments)) direct_->prepare(arguments);
  }

  const char* run(Arguments& arguments) const override {
    const auto weights = kept_pack(arguments);
    return weights ? convolve({{this, &arguments}}, panels_, *weights) : direct_->run(arguments);
  }

  const void* shared_weight(const Arguments& arguments) const override {
    return arguments[kWeight].resident;
  }

  bool can_batch_with(const Arguments& arguments, const Member& other) const override {
    const auto* peer = dynamic_cast<const Winograd*>(other.kernel);
    if (!peer) return false;
    const auto weights = kept_pack(arguments);
    if (weights) return weights == peer->kept_pack(*other.arguments);
    return peer->tile_ == tile_ && direct_->can_batch_with(arguments, directly(other));
  }

  const char* run_batched(const std::vector<Member>& members) const override {
    if (const auto weights = kept_pack(*members[0].arguments)) {
      return convolve(members, batched_panels_.like(panels_), *weights);
    }
    // The pack may have been evicted since the members were matched.
    std::vector<Member> batch{directly(members[0])};
    for (auto member = members.begin() + 1; member != members.end(); ++member) {
      const Member direct = directly(*member);
      if (direct_->can_batch_with(*members[0].arguments, direct)) {
        batch.push_back(direct);
      } else {
        direct.kernel->run(*direct.arguments);
      }
    }
    return direct_->run_batched(batch);
  }

  // A pack that is not kept is never made, so it is the direct kernel's that may be working memory.
  Index scratch_bytes() const override {
    const Index running = workspace(panels_, ceil_div(tiles(), blocks_for(tiles()))).bytes;
    const Index packing = slice_floats() * kFloat + panels_.pack_scratch_bytes();
    return std::max(thread_count() * std::max(running, packing), direct_->scratch_bytes());
  }
  Index held_bytes() const override { return panels_.held_bytes() + direct_->held_bytes(); }

 private:
  struct Call {
    const Winograd& kernel;
    const Arguments& arguments;
    Finisher finisher;
    Index first_tile;  // among those of all the members
  };

  // Where a tile's first output is.
  struct Corner {
    Index image, row, column;
  };

  // One worker's memory, as offsets in floats. It starts with the transformed inputs.
  struct Workspace {
    Index input_stride, product_stride;  // from one position to the next
    Index products, sums, patches, scratchpad;
    Index bytes;
  };

  static Member directly(const Member& member) {
    return {static_cast<const Winograd*>(member.kernel)->direct_.get(), member.arguments};
  }

  Index positions() const { return side_ * side_; }
  Index tiles() const { return shape_.images * down_ * across_; }
  Index slice_floats() const { return positions() * shape_.inputs * panels_.width(); }
  Index pack_bytes() const { return slices_ * panels_.pack_bytes(); }
  Range channels_of(Index slice) const {
    return {slice * panels_.width(), std::min((slice + 1) * panels_.width(), shape_.outputs)};
  }
  Corner corner_of(Index tile) const {
    return {tile / across_ / down_, tile / across_ % down_ * tile_, tile % across_ * tile_};
  }

  // Blocks are even, and if they are few, enough to give each worker the same number of tasks.
  Index blocks_for(Index tiles) const {
    Index blocks = ceil_div(tiles, kMostTiles);
    const auto is_uneven = [&] {
      return blocks * slices_ < 8 * thread_count() && blocks * slices_ % thread_count() != 0;
    };
    while (is_uneven() && tiles / (blocks + 1) >= kLeastTiles) ++blocks;
    return blocks;
  }

  Workspace workspace(const Panels& panels, Index tiles) const {
    constexpr Index kLine = kCacheLine / kFloat;
    // An odd number of cache lines keeps the positions out of each other's sets in the cache.
    const auto spaced = [](Index floats) { return (ceil_div(floats, kLine) | 1) * kLine; };
    Workspace space;
    space.input_stride = spaced(tiles * shape_.inputs);
    space.product_stride = spaced(tiles * panels.width());
    space.products = positions() * space.input_stride;
    space.sums = space.products + positions() * space.product_stride;
    space.patches = space.sums + tile_ * kRunPixels * panels.width();
    space.scratchpad = space.patches + (gemm_k(shape_) + panels.width()) * kTilePixels;
    space.bytes = space.scratchpad * kFloat + panels.scratchpad_bytes();
    return space;
  }

  std::shared_ptr<Block> kept_pack(const Arguments& arguments) const {
    return packed_weight(shape_, arguments[kWeight], {kWinogradPack, tile_, panels_.width()},
                         pack_bytes(), true,
                         [&](char* to) { fill(arguments[kWeight].as<float>(), to); });
  }

  // A slice's panels follow each other as they are read, so each GEMM prefetches for the next.
  void fill(const float* weight, char* to) const {
    const Scratch filters(slice_floats() * kFloat), scratches(panels_.pack_scratch_bytes());
    parallel_for(slices_, 16 * slice_floats() * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   for (Index slice = begin; slice < end; ++slice) {
                     transform_filters(weight, channels_of(slice), filters.of<float>(worker));
                     for (Index position = 0; position < positions(); ++position) {
                       panels_.pack(filters.of(worker), position,
                                    to + (slice * positions() + position) * panels_.panel_bytes(),
                                    scratches.of(worker), worker);
                     }
                   }
                 });
  }

  // [channels, inputs, 3, 3] -> [positions, inputs, width], rounded once.
  void transform_filters(const float* weight, Range channels, float* to) const {
    constexpr Index kAtOnce = 16;  // channels, which divides any width
    const FilterTransform transform = filter_transform(tile_);
    const Index inputs = shape_.inputs, width = panels_.width();
    const auto mix = [&](Index position, const double (&taps)[kTaps][kAtOnce], auto* out) {
      const auto [first, second, third] = transform[position];
      for (Index at = 0; at < kAtOnce; ++at) {
        out[at] = first * taps[0][at] + second * taps[1][at] + third * taps[2][at];
      }
    };
    for (Index input = 0; input < inputs; ++input) {
      for (Index first = 0; first < width; first += kAtOnce) {
        double columns[kTaps][kTaps][kAtOnce] = {}, line[kTaps][kAtOnce];
        for (Index at = 0; at < std::min(kAtOnce, channels.size() - first); ++at) {
          const float* filter =
              weight + ((channels.begin + first + at) * inputs + input) * kTaps * kTaps;
          for (Index tap = 0; tap < kTaps * kTaps; ++tap) {
            columns[tap % kTaps][tap / kTaps][at] = filter[tap];
          }
        }
        for (Index row = 0; row < side_; ++row) {
          for (Index tap = 0; tap < kTaps; ++tap) mix(row, columns[tap], line[tap]);
          for (Index column = 0; column < side_; ++column) {
            mix(column, line, to + ((row * side_ + column) * inputs + input) * width + first);
          }
        }
      }
    }
  }

  // The members' tiles are laid end to end, so a block may take some from each.
  const char* convolve(const std::vector<Member>& members, const Panels& panels,
                       const Block& weights) const {
    std::vector<Call> calls;
    calls.reserve(members.size());
    Index total = 0;
    for (const auto& [kernel, arguments] : members) {
      const Winograd& own = static_cast<const Winograd&>(*kernel);
      const Index pixels = own.shape_.images * own.shape_.window.out_pixels();
      calls.push_back(
          {own, *arguments, Finisher(own.epilogue_, *arguments, pixels, shape_.outputs), total});
      total += own.tiles();
    }
    const Index blocks = blocks_for(total), most = ceil_div(total, blocks), width = panels.width();
    const Workspace space = workspace(panels, most);
    const Scratch scratches(space.bytes);
    std::vector<Index> held(thread_count(), -1);  // the block that each worker has transformed

    const auto run_task = [&](Index block, Index slice, int worker) {
      const Range tiles{block * total / blocks, (block + 1) * total / blocks};
      // Calls body(call, its own tiles, where they start in the block).
      const auto for_each_call = [&](const auto& body) {
        for (const Call& call : calls) {
          const Range own{std::max<Index>(tiles.begin - call.first_tile, 0),
                          std::min(tiles.end - call.first_tile, call.kernel.tiles())};
          if (own.size() > 0) body(call, own, call.first_tile + own.begin - tiles.begin);
        }
      };
      float* const memory = scratches.of<float>(worker);
      if (std::exchange(held[worker], block) != block) {
        for_each_call([&](const Call& call, Range own, Index offset) {
          call.kernel.transform_inputs(call, own,
                                       {memory + offset * shape_.inputs, space.input_stride});
        });
      }
      for (Index position = 0; position < positions(); ++position) {
        panels.multiply(reinterpret_cast<char*>(memory + position * space.input_stride),
                        tiles.size(),
                        weights.data() + (slice * positions() + position) * panels.panel_bytes(),
                        memory + space.products + position * space.product_stride,
                        reinterpret_cast<char*>(memory + space.scratchpad), worker);
      }
      for_each_call([&](const Call& call, Range own, Index offset) {
        call.kernel.finish(call, own, channels_of(slice),
                           {memory + space.products + offset * width, space.product_stride},
                           memory + space.sums, memory + space.patches);
      });
    };
    parallel_for(blocks * slices_, most * positions() * width * (2 * shape_.inputs + 64),
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) {
                     run_task(task / slices_, task % slices_, worker);
                   }
                 });
    return name_.c_str();
  }

  // The channels of each input under a tile, row by row. They are zeros outside the image.
  std::array<const float*, kLargestSide * kLargestSide> pixels_under(const Call& call,
                                                                     Corner corner) const {
    const Axis &rows = shape_.window.rows, &columns = shape_.window.columns;
    const Index top = rows.position(corner.row), left = columns.position(corner.column);
    const Range down = steps_within(top, 1, side_, rows.size);
    const Range across = steps_within(left, 1, side_, columns.size);
    const float* x = call.arguments[kX].as<float>();
    std::array<const float*, kLargestSide * kLargestSide> pixels;
    pixels.fill(zeros_.data());
    for (Index i = down.begin; i < down.end; ++i) {
      const Index first = (corner.image * rows.size + top + i) * columns.size + left;
      for (Index j = across.begin; j < across.end; ++j) {
        pixels[i * side_ + j] = x + (first + j) * shape_.inputs;
      }
    }
    return pixels;
  }

  void transform_inputs(const Call& call, Range tiles, Rows<float> to) const {
    for (Index tile = tiles.begin; tile < tiles.end; ++tile, to.data += shape_.inputs) {
      transforms_.input(pixels_under(call, corner_of(tile)).data(), shape_.inputs, to);
    }
  }

  // Transforms runs of neighbouring tiles back into `sums`, and takes them through the epilogue.
  void finish(const Call& call, Range tiles, Range channels, Rows<const float> products,
              float* sums, float* patches) const {
    const Axis &rows = shape_.window.rows, &columns = shape_.window.columns;
    const Index width = panels_.width(), line_stride = kRunPixels * width;
    for (Index tile = tiles.begin; tile < tiles.end;) {
      const auto [image, row, column] = corner_of(tile);
      const Index pixels = std::min({kRunPixels, columns.out - column, (tiles.end - tile) * tile_});
      for (Index at = 0; at < pixels; at += tile_, ++tile, products.data += width) {
        const Rows<float> lines{sums + at * width, line_stride};
        if (!transforms_.output(products, width, lines)) {
          sum_directly(call, {image, row, column + at}, channels, patches, lines);
        }
      }
      for (Index line = 0; line < std::min(tile_, rows.out - row); ++line) {
        const Index first = (image * rows.out + row + line) * columns.out + column;
        call.finisher.finish({sums + line * line_stride, width}, {first, first + pixels}, channels);
      }
    }
  }

  // The filters, as they were given, times a column of im2col for each pixel of the tile.
  void sum_directly(const Call& call, Corner corner, Range channels, float* patches,
                    Rows<float> lines) const {
    const auto pixels = pixels_under(call, corner);
    const Index k = gemm_k(shape_), count = tile_ * tile_;
    float* const sums = patches + k * kTilePixels;
    std::fill(patches, sums, 0.0f);  // the GEMM is slow on less than a vector of columns
    for (Index tap = 0; tap < kTaps * kTaps; ++tap) {
      for (Index at = 0; at < count; ++at) {
        const float* x = pixels[(at / tile_ + tap / kTaps) * side_ + at % tile_ + tap % kTaps];
        for (Index input = 0; input < shape_.inputs; ++input) {
          patches[(input * kTaps * kTaps + tap) * kTilePixels + at] = x[input];
        }
      }
    }
    microkernels().gemm({call.arguments[kWeight].as<float>() + channels.begin * k, k},
                        channels.size(), {floats(patches), kTilePixels}, k, kTilePixels,
                        {sums, kTilePixels});
    for (Index at = 0; at < count; ++at) {
      float* to = lines.data + at / tile_ * lines.stride + at % tile_ * panels_.width();
      for (Index channel = 0; channel < channels.size(); ++channel) {
        to[channel] = sums[channel * kTilePixels + at];
      }
    }
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  KernelPtr direct_;
  Index tile_, side_;    // the outputs and the inputs along each side of a tile
  Index down_, across_;  // the tiles of an image
  WinogradTransforms transforms_;
  Panels panels_;  // of one slice of the output's channels
  Index slices_;
  std::vector<float> zeros_;  // a pixel of padding
  BatchedPanels batched_panels_;
  std::string name_;
};

}  // namespace

KernelPtr make_winograd(const ConvolutionShape& shape, const Epilogue& epilogue, Index tile,
                        KernelPtr direct) {
  return std::make_shared<Winograd>(shape, epilogue, tile, std::move(direct));
}

}  // namespace kernelserve::convolution
