#include "utf8.hpp"

#include <array>
#include <bit>

namespace scaler {
namespace {

// Returns the size of the UTF-8 sequence at the start of `bytes`, or 0 if it is invalid.
std::size_t get_character_size(std::string_view bytes) {
  constexpr std::array<char32_t, 5> kMinCodePointBySize{0, 0, 0x80, 0x800, 0x10000};
  const auto lead_byte = static_cast<unsigned char>(bytes.front());
  const auto size = static_cast<std::size_t>(std::countl_one(lead_byte));
  if (size == 0) return 1;
  if (size == 1 || size >= kMinCodePointBySize.size() || size > bytes.size()) return 0;
  char32_t code_point = lead_byte & (0x7fU >> size);
  for (const unsigned char byte : bytes.substr(1, size - 1)) {
    if (std::countl_one(byte) != 1) return 0;
    code_point = code_point << 6 | (byte & 0x3fU);
  }
  const bool is_surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
  return code_point >= kMinCodePointBySize[size] && code_point <= 0x10ffff && !is_surrogate ? size : 0;
}

}  // namespace

std::string escape_invalid_utf8(std::string_view bytes) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    if (const std::size_t size = get_character_size(bytes)) {
      text += bytes.substr(0, size);
      bytes.remove_prefix(size);
    } else {
      const auto byte = static_cast<unsigned char>(bytes.front());
      text += {'\\', 'x', kHexDigits[byte >> 4], kHexDigits[byte & 0xf]};
      bytes.remove_prefix(1);
    }
  }
  return text;
}

}  // namespace scaler
