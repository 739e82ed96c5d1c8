// Unpacks the Huffman codes of an ordinary JPEG file, which is most of the work of decoding a crop of it.
// libjpeg-turbo branches on the bits of each code, and does as much for a block that it then drops.
#pragma once

#include <memory>
#include <vector>

#include "bytes.h"

namespace stoker {

class HuffmanTable {
 public:
  static constexpr int kIndexBits = 11;

  struct Code {
    uint8_t bits;     // with those of the value after it; 0 if there is no such code
    uint8_t advance;  // in coefficients, and past the last for the end of a block
    uint16_t mask;    // of the value
  };
  // As many codes as the index settles.
  struct Leap {
    uint8_t bits, advance;
    uint16_t before_last;  // the advance up to the last of them, which counts only if the block reaches that far
  };

  // `definition` is 16 counts and then the symbols, and libjpeg has accepted it.
  HuffmanTable(const uint8_t* definition, bool is_ac);

  // Both take the next bits of the scan, from the highest on.
  Code code(uint64_t bits) const {
    const Code found = codes_[bits >> (64 - kIndexBits)];
    return __builtin_expect(found.bits, 1) ? found : long_code(bits);
  }
  Leap leap(uint64_t bits) const { return leaps_[bits >> (64 - kIndexBits)]; }

 private:
  Code long_code(uint64_t bits) const;

  const uint8_t* const definition_;
  Code codes_[1 << kIndexBits]{};
  Leap leaps_[1 << kIndexBits];
};

// It judges nothing: a file that is unusual, or turns out less than flawless, is left to libjpeg.
class JpegScan {
 public:
  // Null unless the file is one sequential scan with no restarts. Its sampling must be usual, and its header sound.
  static std::unique_ptr<JpegScan> of(Bytes file);

  // Only these columns of pixels are wanted.
  void crop(size_t left, size_t width);
  // Fills the zeroed blocks of the next MCU, or passes over it if `blocks` is null.
  void next(int16_t* const* blocks);
  // Whether all codes were sound, and ended where the data does.
  bool flawless() const;

  const uint8_t* end_marker;

 private:
  struct Block {
    const HuffmanTable *dc, *ac;
    size_t component;
  };

  bool unstuff(const uint8_t* from, const uint8_t* end);
  template <bool kWanted>
  void unpack(int16_t* const* blocks);

  std::unique_ptr<HuffmanTable> tables_[8];  // four of DC, then four of AC
  std::vector<Block> blocks_;
  std::unique_ptr<uint8_t[]> data_;
  size_t size_ = 0, position_ = 0;  // in bits
  size_t mcu_width_ = 8, columns_ = 0, column_ = 0, first_wanted_ = 0, last_wanted_ = SIZE_MAX;
  uint16_t dc_[3]{};
  bool lost_ = false;
};

}  // namespace stoker
