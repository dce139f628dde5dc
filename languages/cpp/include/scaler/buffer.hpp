// The output stream for msgpack::pack.
#pragma once

#include <bit>
#include <cstdint>
#include <msgpack.hpp>
#include <string>

namespace scaler {

struct Buffer {
  std::string bytes;

  void write(const char* data, std::size_t size) { bytes.append(data, size); }
};

}  // namespace scaler

// msgpack-cxx packs an integral double as an integer, so a result of 2.0 would reach Python as an int.
template <>
inline msgpack::packer<scaler::Buffer>& msgpack::packer<scaler::Buffer>::pack_double(double d) {
  m_stream.bytes.push_back('\xcb');
  for (int shift = 56; shift >= 0; shift -= 8) {
    m_stream.bytes.push_back(static_cast<char>(std::bit_cast<std::uint64_t>(d) >> shift));
  }
  return *this;
}

template <>
inline msgpack::packer<scaler::Buffer>& msgpack::packer<scaler::Buffer>::pack_float(float d) {
  return pack_double(d);
}
