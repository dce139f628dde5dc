#include "channel.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "utf8.hpp"

namespace scaler {
namespace {

constexpr std::size_t kMaxErrorBytes = 4000;  // the agent keeps 1,000 characters

// Returns the frame of the message `name`, whose `field_count` fields are written by `pack_fields`.
template <typename PackFields>
std::string encode_frame(std::string_view name, std::uint32_t field_count, PackFields pack_fields) {
  Buffer buffer{std::string(sizeof(std::uint32_t), '\0')};
  msgpack::packer packer(buffer);
  packer.pack_array(1 + field_count).pack(name);
  pack_fields(packer, buffer);
  const std::uint32_t length = htonl(static_cast<std::uint32_t>(buffer.bytes.size() - sizeof length));
  std::memcpy(buffer.bytes.data(), &length, sizeof length);
  return std::move(buffer.bytes);
}

bool receive_exactly(int descriptor, char* data, std::size_t size) {
  while (size > 0) {
    const ssize_t received = recv(descriptor, data, size, MSG_WAITALL);
    if (received > 0) {
      data += received;
      size -= static_cast<std::size_t>(received);
    } else if (received == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::optional<Calls> decode_calls(std::string_view body) {
  const auto reference_without_copy = [](msgpack::type::object_type, std::size_t, void*) { return true; };
  const msgpack::object_handle message = msgpack::unpack(body.data(), body.size(), reference_without_copy);
  std::string_view message_type;
  msgpack::type::make_define_array(message_type).msgpack_unpack(message.get());
  if (message_type != "Calls") return std::nullopt;
  Calls calls;
  msgpack::type::make_define_array(message_type, calls.first, calls.name, calls.arguments, calls.timeouts_seconds)
      .msgpack_unpack(message.get());
  if (calls.arguments.size() != calls.timeouts_seconds.size()) {
    throw std::runtime_error("the agent sent a message that is not a valid Calls");
  }
  return calls;
}

void append_result(Buffer& results, std::string_view payload) {
  const auto size = static_cast<std::uint32_t>(payload.size());
  msgpack::packer(results).pack_bin(size).pack_bin_body(payload.data(), size);
}

void append_error(Buffer& results, std::string_view message) {
  msgpack::packer(results).pack_array(1).pack(escape_invalid_utf8(message.substr(0, kMaxErrorBytes)));
}

std::string encode_offer(std::uint64_t version, const std::vector<std::string>& names) {
  return encode_frame("Offer", 2, [&](auto& packer, Buffer&) { packer.pack(version).pack(names); });
}

std::string encode_results(std::uint64_t first, std::uint32_t count, const Buffer& results, double seconds) {
  return encode_frame("Results", 3, [&](auto& packer, Buffer& buffer) {
    packer.pack(first).pack_array(count);
    buffer.bytes += results.bytes;
    packer.pack(seconds);
  });
}

std::string encode_skipped(std::uint64_t first, std::uint64_t count) {
  return encode_frame("Skipped", 2, [&](auto& packer, Buffer&) { packer.pack(first).pack(count); });
}

std::optional<std::string> Channel::receive() const {
  std::uint32_t length = 0;
  if (!receive_exactly(descriptor_, reinterpret_cast<char*>(&length), sizeof length)) return std::nullopt;
  std::string body(ntohl(length), '\0');
  if (!receive_exactly(descriptor_, body.data(), body.size())) return std::nullopt;
  return body;
}

void Channel::send(std::string_view frame) const {
  while (!frame.empty()) {
    const ssize_t sent = ::send(descriptor_, frame.data(), frame.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      frame.remove_prefix(static_cast<std::size_t>(sent));
    } else if (errno != EINTR) {
      return;  // the agent has exited, which the next receive reports
    }
  }
}

}  // namespace scaler
