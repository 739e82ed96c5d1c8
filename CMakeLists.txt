cmake_minimum_required(VERSION 3.18...4.0)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# No -march flag: vector kernels carry target attributes and are chosen at run time.
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp native/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE native)
target_compile_options(_native PRIVATE -Wall -Wextra)
# Distances must round as NumPy's do, on every CPU.
set_source_files_properties(native/centres.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION stoker)
