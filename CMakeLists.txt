cmake_minimum_required(VERSION 3.24)
project(torch_pjrt LANGUAGES CXX)

option(TORCH_PJRT_IN_PLACE "Put the binaries beside the Python sources" OFF)
option(TORCH_PJRT_FAST_BUILD "Use precompiled headers and unity builds, which clang-tidy cannot read" ON)
set(TORCH_PJRT_SANITIZE "" CACHE STRING "Sanitizers to build with; adds tests/native")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CCACHE ccache)
if(CCACHE)
  # ccache needs these settings to cache what uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_ctime,include_file_mtime ${CCACHE})
endif()
if(TORCH_PJRT_IN_PLACE)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/torch_pjrt/_base")
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/torch_pjrt/_base")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# TorchConfig.cmake is avoided: for a CUDA build of PyTorch it demands a CUDA toolkit.
function(ask_python variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib import metadata, util; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(TORCH_ROOT "util.find_spec('torch').submodule_search_locations[0]")
ask_python(PLUGIN_ROOT "util.find_spec('xla_plugins.xla_cpu_pjrt').submodule_search_locations[0]")

add_compile_options(-Wall)
if(TORCH_PJRT_SANITIZE)
  # PyTorch does not export the type information that vptr checks need.
  set(flags -fsanitize=${TORCH_PJRT_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${flags} -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(${flags})
endif()
include_directories(csrc)
include_directories(SYSTEM "${PLUGIN_ROOT}/include")

function(add_layer name)
  list(TRANSFORM ARGN PREPEND csrc/)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  list(FILTER sources EXCLUDE REGEX "_main\\.cc$")
  add_library(${name} OBJECT ${sources})
endfunction()

# Most of a file's compile time goes to its headers.
function(precompile target)
  if(TORCH_PJRT_FAST_BUILD)
    list(TRANSFORM ARGN REPLACE ".+" "<\\0>")
    target_precompile_headers(${target} PRIVATE ${ARGN})
  endif()
endfunction()

# PyTorch's templates are slow to instantiate, so the files of a folder that uses them are compiled
# together. Their private names must therefore differ.
function(compile_by_folder target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TORCH_PJRT_FAST_BUILD}
                                             UNITY_BUILD_MODE GROUP)
endfunction()

set(standard_headers algorithm chrono cmath functional map memory mutex optional span sstream
                     string unordered_map variant vector)

add_layer(pjrt pjrt/*.cc)
add_layer(core stablehlo/*.cc runtime/*.cc graph/*.cc cost/*.cc ops/core/*.cc)
precompile(core ${standard_headers} future)
# A lowering runs once for each signature, so optimising it would only lengthen the build.
add_layer(lowerings ops/attention/*.cc ops/indexing/*.cc ops/linalg/*.cc ops/nn/*.cc
          ops/pointwise/*.cc ops/products/*.cc ops/random/*.cc ops/reduction/*.cc ops/spatial/*.cc
          ops/special/*.cc)
target_compile_options(lowerings PRIVATE -O0)
precompile(lowerings ${standard_headers} ops/core/lowering.h)
add_layer(backend backend/*.cc)
target_include_directories(backend SYSTEM PUBLIC "${TORCH_ROOT}/include")
# The first leaves far fewer headers to read, and the other two are for Kineto's.
target_compile_definitions(backend PRIVATE AT_PER_OPERATOR_HEADERS FMT_HEADER_ONLY
                                           KINETO_NAMESPACE=libkineto)
compile_by_folder(backend)
# It only strings other ops together, and c10d's headers are slow to optimise.
add_layer(distributed distributed/*.cc)
target_link_libraries(distributed PRIVATE backend)
target_compile_options(distributed PRIVATE -O0)
compile_by_folder(distributed)

file(GLOB bindings CONFIGURE_DEPENDS csrc/python/*.cc)
Python_add_library(_C MODULE WITH_SOABI ${bindings})
compile_by_folder(_C)
# Optimised objects come first, so that the linker keeps their copy of a shared template. PyTorch's
# libraries need no search path: `import torch` has loaded them.
target_link_directories(_C PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(_C PRIVATE backend core pjrt lowerings distributed c10 torch_cpu
                                 torch_python Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

add_executable(_target_compiler csrc/runtime/compile/target_compiler_main.cc)
target_link_libraries(_target_compiler PRIVATE pjrt Threads::Threads ${CMAKE_DL_LIBS})

add_library(_cuda_names MODULE csrc/preload/cuda_names.cc csrc/preload/network_notes.cc)
target_include_directories(_cuda_names SYSTEM PRIVATE "${TORCH_ROOT}/include")
target_compile_options(_cuda_names PRIVATE -fno-threadsafe-statics)
target_link_libraries(_cuda_names PRIVATE ${CMAKE_DL_LIBS})
target_link_options(_cuda_names PRIVATE -Wl,--as-needed)
set_target_properties(_cuda_names PROPERTIES PREFIX "")

if(TORCH_PJRT_SANITIZE)
  add_subdirectory(tests/native)
endif()

# The package reads this before it loads a module that another torch could not link.
ask_python(TORCH_VERSION "metadata.version('torch')")
file(GENERATE OUTPUT "$<TARGET_FILE_DIR:_C>/_torch_version.txt" CONTENT "${TORCH_VERSION}")
install(FILES "$<TARGET_FILE_DIR:_C>/_torch_version.txt" DESTINATION torch_pjrt/_base)
install(TARGETS _C _cuda_names _target_compiler DESTINATION torch_pjrt/_base)
