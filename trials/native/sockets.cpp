// The calls that give a socket an address. A Unix socket's path in the layer is longer than an address can be.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstddef>

#include "changes.hpp"
#include "network.hpp"
#include "wrap.hpp"

using namespace rehearsal;

namespace {

constexpr size_t kPathOffset = offsetof(sockaddr_un, sun_path);

// The addresses that the job asked for. multiprocessing reads one back and hands it to other processes.
struct Bound {
  ino_t socket;
  sockaddr_un address;
};
Bound bound[64];
std::atomic<size_t> bound_count;

ino_t identity(int socket) {
  struct stat status {};
  kernel(SYS_fstat, socket, &status);
  return status.st_ino;
}

long call_through_folder(long number, int socket, std::string_view stored) {
  const Descriptor folder(Path(parent_of(stored)).c_str(), O_PATH);
  if (folder.number < 0) return folder.number;
  Path path = descriptor_link(folder.number);
  path.add(after(stored, parent_of(stored).size()));
  sockaddr_un address{AF_UNIX, {}};
  if (path.size() >= sizeof address.sun_path) return -ENAMETOOLONG;
  std::memcpy(address.sun_path, path.c_str(), path.size());
  return kernel(number, socket, &address, sizeof address);
}

long bind_in_layer(int socket, const Path& file, const Node& node) {
  if (const long error = prepare_new(node)) return error == -EEXIST ? -EADDRINUSE : error;
  if (const long error = call_through_folder(SYS_bind, socket, node.stored())) return error;
  Bound& slot = bound[bound_count++ % std::size(bound)];
  slot = {identity(socket), {AF_UNIX, {}}};
  std::memcpy(slot.address.sun_path, file.c_str(), file.size());
  return 0;
}

// `address` is null for a socket that is connected.
template <class Send>
ssize_t send_if_allowed(int socket, const void* address, socklen_t size, Send send) {
  const auto* to = static_cast<const sockaddr*>(address);
  if (!may_reach(socket, to, size)) return as_libc(refuse_address(socket, to, size));
  const ssize_t sent = send();
  if (sent >= 0 || errno != EPIPE || !guards_network() || !is_datagram(socket)) return sent;
  sockaddr_storage peer{};  // connect_socket has muted it
  size = sizeof peer;
  kernel(SYS_getpeername, socket, &peer, &size);
  return as_libc(refuse_address(socket, reinterpret_cast<sockaddr*>(&peer), size));
}

}  // namespace

long rehearsal::connect_socket(int socket, const sockaddr* address, socklen_t size) {
  if (!may_reach(socket, address, size)) {
    if (address->sa_family == AF_UNIX || !is_datagram(socket)) return refuse_address(socket, address, size);
    kernel(SYS_shutdown, socket, SHUT_WR);  // programs connect such a socket only to learn their own address, too
  }
  note_own_client(socket, address, size);
  const Redirect redirect(AT_FDCWD, file_of(address, size).c_str());
  if (!redirect.node.diverted) return kernel(SYS_connect, socket, address, size);
  return redirect.error ? redirect.error : call_through_folder(SYS_connect, socket, redirect.path);
}

WRAP(int, connect, (int socket, const sockaddr* address, socklen_t size)) {
  return as_libc(connect_socket(socket, address, size));
}

WRAP(int, bind, (int socket, const sockaddr* address, socklen_t size)) {
  const Path file = file_of(address, size);
  if (guards_files() && file.size() && file.size() < sizeof(sockaddr_un::sun_path)) {
    const Node node(AT_FDCWD, file.c_str(), false);
    if (!node.direct) return as_libc(bind_in_layer(socket, file, node));
  }
  if (const long error = check_port_is_free(socket, address, size)) return as_libc(error);
  if (NEXT(bind)(socket, address, size)) return -1;
  note_own_port(socket);
  return 0;
}

WRAP(int, accept4, (int socket, sockaddr* address, socklen_t* size, int flags)) {
  pollfd waiting{socket, POLLIN, 0};
  // Its caller may have seen the connection come, and so not expect to wait for another.
  const bool must_not_wait = !(kernel(SYS_fcntl, socket, F_GETFL) & O_NONBLOCK) && poll(&waiting, 1, 0) > 0;
  while (true) {
    const int connection = NEXT(accept4)(socket, address, size, flags);
    if (connection < 0 || may_serve(connection)) return connection;
    kernel(SYS_close, connection);
    if (must_not_wait && poll(&waiting, 1, 0) <= 0) return as_libc(-ECONNABORTED);
  }
}

WRAP(int, accept, (int socket, sockaddr* address, socklen_t* size)) { return wrapped_accept4(socket, address, size, 0); }

WRAP(ssize_t, sendto, (int socket, const void* data, size_t bytes, int flags, const sockaddr* to, socklen_t size)) {
  return send_if_allowed(socket, to, size, [&] { return NEXT(sendto)(socket, data, bytes, flags, to, size); });
}

WRAP(ssize_t, send, (int socket, const void* data, size_t bytes, int flags)) {
  return wrapped_sendto(socket, data, bytes, flags, nullptr, 0);
}

WRAP(ssize_t, sendmsg, (int socket, const msghdr* message, int flags)) {
  const auto send = [&] { return NEXT(sendmsg)(socket, message, flags); };
  return send_if_allowed(socket, message->msg_name, message->msg_namelen, send);
}

WRAP(int, sendmmsg, (int socket, mmsghdr* messages, unsigned count, int flags)) {
  for (unsigned index = 0; index < count; ++index) {
    const ssize_t sent = wrapped_sendmsg(socket, &messages[index].msg_hdr, flags);
    if (sent < 0) return index ? index : -1;
    messages[index].msg_len = sent;
  }
  return count;
}

WRAP(int, getsockname, (int socket, sockaddr_un* address, socklen_t* size)) {
  const size_t room = size ? *size : 0;
  if (NEXT(getsockname)(socket, address, size)) return -1;
  const ino_t wanted = bound_count ? identity(socket) : 0;
  for (const Bound& slot : bound) {
    if (!wanted || slot.socket != wanted) continue;
    *size = kPathOffset + std::strlen(slot.address.sun_path) + 1;
    std::memcpy(address, &slot.address, room < *size ? room : *size);
  }
  return 0;
}
