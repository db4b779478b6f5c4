// `alloclab exec` preloads this into every program of a job. A command such as `PYTHONPATH=. python train.py` would
// otherwise drop the folder from which Python loads the allocator, and run under PyTorch's own without a word.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void keep_folder_first() {
  const char *const folder = getenv("ALLOCLAB_STARTUP_FOLDER"), *const others = getenv("PYTHONPATH");
  if (!folder) return;
  const size_t length = strlen(folder);
  if (others && strncmp(others, folder, length) == 0 && (others[length] == ':' || !others[length])) return;
  char* path;
  if (asprintf(&path, others && *others ? "%s:%s" : "%s", folder, others) < 0) return;
  setenv("PYTHONPATH", path, 1);
  free(path);
}
