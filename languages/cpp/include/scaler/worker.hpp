// Offers C++ functions to a Scaler cluster. Run the program with `scaler worker ADDRESS --command PROGRAM`.
#pragma once

#include <functional>
#include <map>
#include <msgpack.hpp>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "scaler/buffer.hpp"

namespace scaler {

class Worker {
 public:
  // Takes the arguments as one MessagePack array, and packs one value.
  using Handler = std::function<void(const msgpack::object& arguments, Buffer& result)>;

  // Registers `function` as `name`. Its parameters and result may be of any types that msgpack-cxx converts.
  // An exception fails the call.
  template <typename Function>
  Worker& offer(const std::string& name, Function function) {
    return offer_handler(name, make_handler(std::function{std::move(function)}));
  }

  // Registers `handler` as `name`, for a function with a variable number of arguments.
  Worker& offer_handler(const std::string& name, Handler handler);

  // Runs calls until the agent closes the socket, and returns the program's exit status.
  [[nodiscard]] int serve() const;

 private:
  template <typename Result, typename... Parameters>
  static Handler make_handler(std::function<Result(Parameters...)> function) {
    return [function = std::move(function)](const msgpack::object& packed, Buffer& result) {
      auto arguments = convert_arguments<std::decay_t<Parameters>...>(packed, std::index_sequence_for<Parameters...>{});
      const auto call = [&](auto&... argument) -> Result { return function(std::forward<Parameters>(argument)...); };
      if constexpr (std::is_void_v<Result>) {
        std::apply(call, arguments);
        msgpack::pack(result, msgpack::type::nil_t{});
      } else {
        msgpack::pack(result, std::apply(call, arguments));
      }
    };
  }

  template <typename... Types, std::size_t... Index>
  static std::tuple<Types...> convert_arguments(const msgpack::object& packed, std::index_sequence<Index...>) {
    if (packed.via.array.size != sizeof...(Types)) {
      throw std::invalid_argument("it takes " + std::to_string(sizeof...(Types)) +
                                  (sizeof...(Types) == 1 ? " argument" : " arguments") + ", and was given " +
                                  std::to_string(packed.via.array.size));
    }
    return {convert_argument<Types>(packed.via.array.ptr[Index], Index + 1)...};
  }

  template <typename Type>
  static Type convert_argument(const msgpack::object& packed, std::size_t position) {
    try {
      if constexpr (msgpack::has_as<Type>::value) {
        return packed.as<Type>();
      } else {
        Type value{};  // `as` would leave a member uninitialised if a map lacks its key
        packed.convert(value);
        return value;
      }
    } catch (const msgpack::type_error&) {
      throw std::invalid_argument("argument " + std::to_string(position) + " has the wrong type, or is out of range");
    }
  }

  std::map<std::string, Handler, std::less<>> handlers_;
};

}  // namespace scaler
