// The float types, under torch's names. The 16-bit ones are handled as bits, so that no CUDA header is needed.
#pragma once

enum class Dtype { bfloat16, float16, float32 };
using Bits16 = unsigned short;
