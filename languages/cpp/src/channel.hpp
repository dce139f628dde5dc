// The frames that a worker program and its agent exchange.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "scaler/buffer.hpp"

namespace scaler {

// `arguments` are views into the frame that was decoded.
struct Calls {
  std::uint64_t first = 0;
  std::string name;
  std::vector<std::optional<std::string_view>> arguments;
  std::vector<double> timeouts_seconds;
};

// Returns nullopt if `body` is another type of message. Unknown trailing fields are ignored.
std::optional<Calls> decode_calls(std::string_view body);

void append_result(Buffer& results, std::string_view payload);
void append_error(Buffer& results, std::string_view message);

std::string encode_offer(std::uint64_t version, const std::vector<std::string>& names);
std::string encode_results(std::uint64_t first, std::uint32_t count, const Buffer& results, double seconds);
std::string encode_skipped(std::uint64_t first, std::uint64_t count);

class Channel {
 public:
  explicit Channel(int descriptor) : descriptor_(descriptor) {}

  // Returns the next frame's body, or nullopt if the agent has closed the socket.
  [[nodiscard]] std::optional<std::string> receive() const;
  void send(std::string_view frame) const;

 private:
  int descriptor_;
};

}  // namespace scaler
