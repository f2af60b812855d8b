// The process that compiles with libtpu for a TPU that is not here.
//
// usage: _target_compiler LIBTPU TOPOLOGY CHIPS_PER_HOST...
// Standard input is a socket. Start-up and each request get one reply, which is empty or an error.
// A request is options, text, and a word that if not empty asks for the figures as a second reply.
#include <unistd.h>

#include <cstdlib>

#include "pjrt/handles.h"
#include "runtime/frames.h"

namespace {

using namespace torch_pjrt;

template <class Work>
bool reply_after(Work work) {
  std::string error;
  try {
    work();
  } catch (const std::exception& failure) {
    error = str("libtpu: ", failure.what());
  }
  runtime::send_frame(STDIN_FILENO, error);
  return error.empty();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  // Without the first, libtpu keeps calling the cloud metadata address. The second lets several
  // processes load it, and the rest quiet its warnings.
  setenv("TPU_SKIP_MDS_QUERY", "1", 1);
  setenv("ALLOW_MULTIPLE_LIBTPU_LOAD", "1", 1);
  setenv("TPU_WORKER_ID", "0", 1);
  setenv("TPU_WORKER_HOSTNAMES", "localhost", 1);
  setenv("TPU_LOG_DIR", "disabled", 0);

  pjrt::Topology topology;
  const bool started = reply_after([&] {
    std::vector<int64_t> bounds;
    for (int i = 3; i < argc; ++i) bounds.push_back(std::stoll(argv[i]));
    topology = pjrt::Topology::create(pjrt::Plugin::load(argv[1]), argv[2],
                                      {{"chips_per_host_bounds", bounds}});
  });
  while (started) {
    const std::optional<std::string> options = runtime::receive_frame(STDIN_FILENO);
    const std::optional<std::string> text = runtime::receive_frame(STDIN_FILENO);
    const std::optional<std::string> wish = runtime::receive_frame(STDIN_FILENO);
    if (!options || !text || !wish) break;
    std::string figures;
    const bool compiled = reply_after([&] {
      const pjrt::Executable executable = topology.compile(*text, *options);
      if (!wish->empty()) figures = executable.figures();
    });
    if (compiled && !wish->empty()) runtime::send_frame(STDIN_FILENO, figures);
  }
  _exit(0);  // libtpu's threads are still running.
}
