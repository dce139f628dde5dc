#include "scaler/worker.hpp"

#include <fcntl.h>

#include <chrono>
#include <cstdlib>
#include <iostream>

#include "channel.hpp"
#include "control_block.hpp"

namespace scaler {
namespace {

constexpr std::uint64_t kProtocolVersion = 2;
constexpr int kChannelDescriptor = 3;
constexpr int kControlBlockDescriptor = 4;
constexpr std::size_t kMaxResultBytes = std::size_t{255} << 20;

// Results that are in the journal and have not been sent to the agent.
class ResultBatch {
 public:
  ResultBatch(const Channel& channel, ControlBlock& control_block, std::uint64_t first_call)
      : channel_(channel), control_block_(control_block), first_call_(first_call) {
    control_block_.reset_journal(first_call_);
  }

  // Appends the next call's `result`. It is not journaled if `is_last`, because `send` follows at once.
  void append(const Buffer& result, bool is_last) {
    results_.bytes += result.bytes;
    const std::uint64_t call_number = first_call_ + result_count_++;
    if (!is_last && !control_block_.append_to_journal(call_number, result.bytes)) send();
  }

  void send() {
    const auto now = std::chrono::steady_clock::now();
    std::cout.flush();
    channel_.send(
        encode_results(first_call_, result_count_, results_, std::chrono::duration<double>(now - started_at_).count()));
    first_call_ += std::exchange(result_count_, 0);
    results_ = {};
    started_at_ = now;
    control_block_.reset_journal(first_call_);
  }

 private:
  const Channel& channel_;
  ControlBlock& control_block_;
  std::uint64_t first_call_;
  std::uint32_t result_count_ = 0;
  Buffer results_;
  std::chrono::steady_clock::time_point started_at_ = std::chrono::steady_clock::now();
};

// Calls `handler`, registered as `name`, with the arguments in `payload`. Returns its encoded result or error.
Buffer run_call(const Worker::Handler* handler, const std::string& name, std::optional<std::string_view> payload) {
  Buffer result;
  try {
    if (handler == nullptr) throw std::invalid_argument("this worker offers no such function");
    if (!payload) throw std::invalid_argument("the call has already failed");
    const msgpack::object_handle arguments = msgpack::unpack(payload->data(), payload->size());
    if (arguments->type != msgpack::type::ARRAY) throw std::invalid_argument("the arguments are not an array");
    Buffer value;
    (*handler)(arguments.get(), value);
    if (value.bytes.size() > kMaxResultBytes) throw std::length_error("the result is over the limit of 255 MiB");
    append_result(result, value.bytes);
  } catch (const std::exception& error) {
    append_error(result, name + ": " + error.what());
  } catch (...) {
    append_error(result, name + ": an exception that does not derive from std::exception");
  }
  return result;
}

void run_batch(const Calls& calls, const Worker::Handler* handler, const Channel& channel,
               ControlBlock& control_block) {
  ResultBatch results(channel, control_block, calls.first);
  std::size_t index = 0;
  for (; index < calls.arguments.size() && control_block.try_start_call(calls.first + index); ++index) {
    control_block.set_deadline(calls.timeouts_seconds[index]);
    const Buffer result = run_call(handler, calls.name, calls.arguments[index]);
    control_block.set_deadline(0);
    results.append(result, index + 1 == calls.arguments.size());
  }
  results.send();
  if (index < calls.arguments.size()) channel.send(encode_skipped(calls.first + index, calls.arguments.size() - index));
}

}  // namespace

Worker& Worker::offer_handler(const std::string& name, Handler handler) {
  if (!handlers_.emplace(name, std::move(handler)).second) throw std::invalid_argument(name + " is offered twice");
  return *this;
}

int Worker::serve() const {
  try {
    ControlBlock control_block(kControlBlockDescriptor);
    const Channel channel(kChannelDescriptor);
    for (const int descriptor : {kChannelDescriptor, kControlBlockDescriptor}) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    std::vector<std::string> names;
    names.reserve(handlers_.size());
    for (const auto& [name, handler] : handlers_) names.push_back(name);
    channel.send(encode_offer(kProtocolVersion, names));
    while (const std::optional<std::string> body = channel.receive()) {
      const std::optional<Calls> calls = decode_calls(*body);
      if (!calls) continue;  // a message from a later release
      const auto entry = handlers_.find(calls->name);
      run_batch(*calls, entry == handlers_.end() ? nullptr : &entry->second, channel, control_block);
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "scaler: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace scaler
