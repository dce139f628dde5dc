cmake_minimum_required(VERSION 3.21)
project(scaler VERSION 0.1.0 LANGUAGES CXX)

include(GNUInstallDirs)

# msgpack-cxx is header-only, and its CMake package has had three names.
find_path(MSGPACK_INCLUDE_DIR msgpack.hpp REQUIRED)

add_library(scaler-worker src/channel.cpp src/control_block.cpp src/utf8.cpp src/worker.cpp)
add_library(scaler::worker ALIAS scaler-worker)
set_target_properties(scaler-worker PROPERTIES EXPORT_NAME worker)
target_compile_features(scaler-worker PUBLIC cxx_std_20)
target_compile_definitions(scaler-worker PUBLIC MSGPACK_NO_BOOST)
target_compile_options(scaler-worker PRIVATE -Wall -Wextra -Wconversion)
target_include_directories(scaler-worker PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(scaler-worker SYSTEM PUBLIC ${MSGPACK_INCLUDE_DIR})

install(TARGETS scaler-worker EXPORT scaler-config)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT scaler-config NAMESPACE scaler:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/scaler)

option(SCALER_BUILD_TESTS "Build the example and the tests, which need nlohmann_json" OFF)
if(SCALER_BUILD_TESTS)
  find_package(nlohmann_json 3 REQUIRED)
  add_executable(pricer examples/pricer.cpp)
  add_executable(conformance-worker tests/conformance_worker.cpp)
  add_executable(vectors-test tests/vectors_test.cpp)
  target_link_libraries(pricer scaler::worker)
  target_link_libraries(conformance-worker scaler::worker)
  target_link_libraries(vectors-test scaler::worker nlohmann_json::nlohmann_json)
  target_include_directories(vectors-test PRIVATE src)
  enable_testing()
  add_test(NAME vectors COMMAND vectors-test ${PROJECT_SOURCE_DIR}/../../docs/protocol/vectors.json)
endif()
