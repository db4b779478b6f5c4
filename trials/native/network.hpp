// Keeps a job's connections among its own processes. docs/your-files.md says what passes.
#pragma once

#include <sys/socket.h>

#include "layer.hpp"

namespace rehearsal {

// Adds to the layer's list, and returns the error that the job gets.
long refuse_connection(std::string_view port_name, std::string_view what);

// Whether the job may connect or send to this address.
bool may_reach(int socket, const sockaddr* address, socklen_t size);
long refuse_address(int socket, const sockaddr* address, socklen_t size);
bool is_datagram(int socket);
void note_own_port(int socket);

// The file that a Unix socket's address names. Empty for any other address.
Path file_of(const sockaddr* address, socklen_t size);
// The system call, in the view and past those checks.
long connect_socket(int socket, const sockaddr* address, socklen_t size);

}  // namespace rehearsal
