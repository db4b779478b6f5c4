#pragma once

#include <exception>
#include <string>

namespace alloclab {

// For calls from Python, which no exception may reach. Returns null, or what went wrong.
template <class Work>
const char* problem_in(const Work& work) try {
  work();
  return nullptr;
} catch (const std::exception& error) {
  static std::string problem;
  problem = error.what();
  return problem.c_str();
}

}  // namespace alloclab
