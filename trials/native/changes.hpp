// Every way to change a file, done in the layer. Each returns what the system call would.
#pragma once

#include "layer.hpp"

namespace rehearsal {

constexpr int kWritingFlags = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;

long open_to_write(int folder, const char* path, int flags, int mode);
long truncate_file(const char* path, long size);
long remove_entry(int folder, const char* path, int flags);
long rename_entry(int from_folder, const char* from_path, int to_folder, const char* to_path, int flags);
long link_entry(int from_folder, const char* from_path, int to_folder, const char* to_path, int flags);

// After this, a new entry can be made at node.stored().
long prepare_new(const Node& node);

// Where a change of mode, owner or times goes. Null if it is to be left out: on a real folder or a large file.
long prepare_attributes(const Node& node, const char*& stored);

}  // namespace rehearsal
