// Finds the site of the Python stack that is asking for memory.
//
// A program makes hundreds of thousands of requests from a few hundred stacks. So Python is asked about each stack
// once, and its answer is kept here.
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

// From CPython's C API. The interpreter that loads this library supplies them, so one build serves every version.
// They are weak, since a program without Python may load it too.
extern "C" {
struct PyObject;
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int);
[[gnu::weak]] void Py_IncRef(PyObject*);
[[gnu::weak]] void Py_DecRef(PyObject*);
[[gnu::weak]] PyObject* PyEval_GetFrame();
[[gnu::weak]] PyObject* PyFrame_GetBack(PyObject*);
[[gnu::weak]] PyObject* PyFrame_GetCode(PyObject*);
[[gnu::weak]] int PyFrame_GetLineNumber(PyObject*);
[[gnu::weak]] int PyFrame_GetLasti(PyObject*);  // from 3.11
[[gnu::weak]] PyObject* PyObject_CallNoArgs(PyObject*);
[[gnu::weak]] long PyLong_AsLong(PyObject*);
[[gnu::weak]] void PyErr_WriteUnraisable(PyObject*);
}

namespace {

// Each frame's code and its place in it, innermost first.
using Stack = std::vector<std::pair<PyObject*, int>>;

constexpr uint32_t kNoSite = 0;
constexpr std::size_t kUsualDepth = 64;

// The GIL guards these. They are never destroyed, since tensors may be made during exit.
struct Sites {
  PyObject* ask_python = nullptr;
  std::map<Stack, uint32_t> known;
};

Sites &of_trace = *new Sites, &of_history = *new Sites;

Stack current_stack() {
  Stack stack;
  stack.reserve(kUsualDepth);
  PyObject* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame) {
    PyObject* code = PyFrame_GetCode(frame);
    stack.emplace_back(code, PyFrame_GetLasti ? PyFrame_GetLasti(frame) : PyFrame_GetLineNumber(frame));
    Py_DecRef(code);  // the running frame still holds it
    PyObject* caller = PyFrame_GetBack(frame);
    Py_DecRef(frame);
    frame = caller;
  }
  return stack;
}

uint32_t site_of(const Stack& stack, Sites& sites) {
  if (const auto found = sites.known.find(stack); found != sites.known.end()) return found->second;
  PyObject* answer = PyObject_CallNoArgs(sites.ask_python);
  if (!answer) {
    PyErr_WriteUnraisable(sites.ask_python);
    return kNoSite;
  }
  const auto site = static_cast<uint32_t>(PyLong_AsLong(answer));
  Py_DecRef(answer);
  if (sites.known.emplace(stack, site).second) {
    for (const auto& [code, instruction] : stack) Py_IncRef(code);  // or other code could take its address
  }
  return site;
}

// Forgets every stack. `site_here()` returns the site of its caller's stack.
void start(Sites& sites, PyObject* site_here) {
  const int gil = PyGILState_Ensure();
  Py_IncRef(site_here);
  PyObject* earlier = std::exchange(sites.ask_python, site_here);
  for (const auto& [stack, site] : std::exchange(sites.known, {})) {
    for (const auto& [code, instruction] : stack) Py_DecRef(code);
  }
  Py_DecRef(earlier);
  PyGILState_Release(gil);
}

// Any thread may call it, with or without the GIL.
uint32_t find(Sites& sites) {
  const int gil = PyGILState_Ensure();
  const uint32_t site = site_of(current_stack(), sites);
  PyGILState_Release(gil);
  return site;
}

}  // namespace

// A trial's trace and a program's own memory history number their sites apart.
extern "C" void sites_start(PyObject* site_here) { start(of_trace, site_here); }
extern "C" uint32_t sites_find() { return find(of_trace); }
extern "C" void sites_start_for_history(PyObject* site_here) { start(of_history, site_here); }
extern "C" uint32_t sites_find_for_history() { return find(of_history); }
