// Keeps a job's connections among its own processes. docs/design/your-files.md says what passes.
#pragma once

#include <sys/socket.h>

#include "layer.hpp"

namespace rehearsal {

// Whether the job may connect or send to this address.
bool may_reach(int socket, const sockaddr* address, socklen_t size);
long refuse_address(int socket, const sockaddr* address, socklen_t size);
bool is_datagram(int socket);
void note_own_port(int socket);

// Refuses a port that another program has, which the kernel lets some sockets share.
long check_port_is_free(int socket, const sockaddr* address, socklen_t size);
// Before a connection to the job's own server, so that the server will know it.
void note_own_client(int socket, const sockaddr* server, socklen_t size);
// Whether a connection that the job has accepted is from one of its own processes. Any other is listed as refused.
bool may_serve(int connection);

// The file that a Unix socket's address names. Empty for any other address.
Path file_of(const sockaddr* address, socklen_t size);
// The system call, in the view and past those checks.
long connect_socket(int socket, const sockaddr* address, socklen_t size);

}  // namespace rehearsal
