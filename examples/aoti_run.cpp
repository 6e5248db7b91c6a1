// Runs an AOTInductor package on one tensor, with no Python. docs/deployment.md says how to build it.
// The tensors' files are those of torch.save and torch.load.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) {
  std::ifstream input(argc == 4 ? argv[2] : "", std::ios::binary);
  if (!input) {
    std::cerr << "usage: aoti_run PACKAGE.pt2 INPUT.pt OUTPUT.pt\n";
    return 2;
  }
  const std::vector<char> saved{std::istreambuf_iterator<char>(input), {}};
  const at::Tensor x = torch::jit::pickle_load(saved).toTensor();

  torch::inductor::AOTIModelPackageLoader package(argv[1]);
  const at::Tensor y = package.run({x}).at(0);

  const std::vector<char> result = torch::jit::pickle_save(y.cpu());
  return std::ofstream(argv[3], std::ios::binary).write(result.data(), result.size()).flush() ? 0 : 1;
}
