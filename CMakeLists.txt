# Builds the two native parts of the wheel: the router and the CPU kernels.
cmake_minimum_required(VERSION 3.24...4.5)
project(graft LANGUAGES CXX)

find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin")
if(NOT CARGO)
  message(FATAL_ERROR "Graft's router needs Rust: install it from https://rustup.rs")
endif()

# Cargo knows what is out of date, so it is always asked.
set(router "${PROJECT_SOURCE_DIR}/router")
add_custom_target(router ALL
  COMMAND "${CARGO}" build --release --locked --target-dir "${router}/target"
  WORKING_DIRECTORY "${router}"
  USES_TERMINAL VERBATIM)
install(PROGRAMS "${router}/target/release/graft-router" DESTINATION "${SKBUILD_SCRIPTS_DIR}")

add_subdirectory(server/csrc)
