// Decodes the part of a JPEG file that a crop and a resize need.
#pragma once

#include "jpeg_library.h"
#include "resize.h"

namespace stoker {

struct JpegHeader {
  int64_t height = 0, width = 0, components = 0;  // all 0 unless it starts as a JPEG file of 8 bits does
  bool usual_sampling = false;                    // grey, 4:4:4, 4:2:2 or 4:2:0
};

JpegHeader jpeg_header(Bytes file);

// Writes RGB. Throws JpegFault, whether the damage lies in the crop or not.
void decode_jpeg(const JpegLibrary& library, Bytes file, const Geometry& geometry, bool antialias, uint8_t* out);

}  // namespace stoker
