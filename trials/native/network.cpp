#include "network.hpp"

#include <arpa/inet.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>

#include "processes.hpp"
#include "wrap.hpp"

namespace rehearsal {
namespace {

constexpr size_t kPathOffset = offsetof(sockaddr_un, sun_path);
constexpr int kNameServerPort = 53;
// libc asks these for the names of hosts and users.
constexpr std::string_view kNameServices[] = {"/run/nscd", "/var/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb",
                                              "/run/nslcd", "/run/avahi-daemon", "/var/lib/sss/pipes/nss"};

thread_local bool is_opening_http = false;

bool is_internet(const sockaddr* address) { return address->sa_family == AF_INET || address->sa_family == AF_INET6; }

// Both families have it at the same offset.
int port_of(const sockaddr* address) { return ntohs(reinterpret_cast<const sockaddr_in*>(address)->sin_port); }

// Only an address of this machine can be bound.
bool is_this_machine(const sockaddr* address, socklen_t size) {
  sockaddr_in6 any_port{};
  size = std::min<socklen_t>(size, sizeof any_port);
  std::memcpy(&any_port, address, size);
  any_port.sin6_port = 0;
  const long probe = kernel(SYS_socket, address->sa_family, SOCK_STREAM | SOCK_CLOEXEC);
  const bool is_bound = kernel(SYS_bind, probe, &any_port, size) == 0;
  kernel(SYS_close, probe);
  return is_bound;
}

// Its name in marks/. Empty for an address that the job cannot own there.
Path port_name(int socket, const sockaddr* address, socklen_t size) {
  Path name;
  if (is_internet(address) && is_this_machine(address, size)) {
    name.add(is_datagram(socket) ? "/udp-" : "/tcp-").add_number(port_of(address));
  } else if (address->sa_family == AF_UNIX && !file_of(address, size).size()) {
    name.add("/unix-").add_number(hash_of({reinterpret_cast<const char*>(address), size}));
  }
  return name;
}

bool may_reach_file(const Path& file) {
  const Node node(AT_FDCWD, file.c_str(), true);
  const auto is_it = [&](std::string_view service) { return is_inside(node.path(), service); };
  if (node.error || !node.exists() || std::any_of(std::begin(kNameServices), std::end(kNameServices), is_it)) return true;
  // The mark is for a job that writes its files directly.
  return node.place == Place::kUpper || is_marked(Path("/file-").add_number(hash_of(node.path())));
}

int option_of(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  kernel(SYS_getsockopt, socket, SOL_SOCKET, name, &value, &size);
  return value;
}

// One end of a socket. `call` is getsockname or getpeername.
struct End {
  End(long call, int socket) : error(kernel(call, socket, &storage, &size)) {}
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  const long error;
};

Path client_name(const End& end) { return Path("/client-").add_number(port_of(end.address())); }

bool is_own_client(int connection) {
  if (option_of(connection, SO_DOMAIN) == AF_UNIX) {
    ucred client{};
    socklen_t size = sizeof client;
    return !kernel(SYS_getsockopt, connection, SOL_SOCKET, SO_PEERCRED, &client, &size) && is_own_process(client.pid);
  }
  const End client(SYS_getpeername, connection);
  if (client.error) return true;  // it has hung up, so nothing can reach it
  return is_this_machine(client.address(), client.size) && take_mark(client_name(client));
}

}  // namespace

bool is_datagram(int socket) {
  const int type = option_of(socket, SO_TYPE);
  return type == SOCK_DGRAM || type == SOCK_RAW;
}

Path file_of(const sockaddr* address, socklen_t size) {
  if (!address || size <= kPathOffset || address->sa_family != AF_UNIX) return Path();
  const char* path = reinterpret_cast<const sockaddr_un*>(address)->sun_path;
  return Path({path, strnlen(path, size - kPathOffset)});
}

void note_own_port(int socket) {
  const End own(SYS_getsockname, socket);
  if (!guards_network() || own.error) return;
  Path name = port_name(socket, own.address(), own.size);
  if (const Path file = file_of(own.address(), own.size); file.size()) {
    name.add("/file-").add_number(hash_of(Node(AT_FDCWD, file.c_str(), true).path()));
  }
  mark(name);
}

long check_port_is_free(int socket, const sockaddr* address, socklen_t size) {
  if (!guards_network() || !address || !is_internet(address) || !port_of(address)) return 0;
  const int is_stream = !is_datagram(socket);
  if (!option_of(socket, SO_REUSEPORT) && (is_stream || !option_of(socket, SO_REUSEADDR))) return 0;
  const long probe = kernel(SYS_socket, address->sa_family, option_of(socket, SO_TYPE) | SOCK_CLOEXEC);
  kernel(SYS_setsockopt, probe, SOL_SOCKET, SO_REUSEADDR, &is_stream, sizeof is_stream);  // past closed connections
  const long result = kernel(SYS_bind, probe, address, size);
  kernel(SYS_close, probe);
  if (result != -EADDRINUSE || is_marked(port_name(socket, address, size))) return 0;
  return refuse("", Path("a share of another program's port ").add_number(port_of(address)).view());
}

void note_own_client(int socket, const sockaddr* server, socklen_t size) {
  if (!guards_network() || !server || !is_internet(server) || is_datagram(socket)) return;
  if (!is_marked(port_name(socket, server, size))) return;
  sockaddr_in6 any{};
  any.sin6_family = server->sa_family;
  kernel(SYS_bind, socket, &any, sizeof any);  // which gives it its port now, unless it has one
  mark(client_name(End(SYS_getsockname, socket)));
}

bool may_serve(int connection) {
  if (!guards_network()) return true;
  const End own(SYS_getsockname, connection);
  if (is_own_client(connection)) {
    if (is_internet(own.address())) mark(Path("/served-").add_number(port_of(own.address())));
    return true;
  }
  Path what("a connection from outside the job");
  if (is_internet(own.address())) what.add(" to its port ").add_number(port_of(own.address()));
  refuse("", what.view());
  return false;
}

bool may_reach(int socket, const sockaddr* address, socklen_t size) {
  if (!guards_network() || is_opening_http || !address || size < sizeof address->sa_family) return true;
  if (address->sa_family == AF_UNSPEC || address->sa_family == AF_NETLINK) return true;
  if (is_internet(address) && port_of(address) == kNameServerPort) return true;
  if (const Path file = file_of(address, size); file.size()) return may_reach_file(file);
  return is_marked(port_name(socket, address, size));
}

long refuse_address(int socket, const sockaddr* address, socklen_t size) {
  Path what(is_datagram(socket) ? "a datagram to " : "a connection to ");
  if (is_internet(address)) {
    char host[INET6_ADDRSTRLEN];
    const bool is_six = address->sa_family == AF_INET6;
    const size_t offset = is_six ? offsetof(sockaddr_in6, sin6_addr) : offsetof(sockaddr_in, sin_addr);
    inet_ntop(address->sa_family, reinterpret_cast<const char*>(address) + offset, host, sizeof host);
    what.add(is_six ? "[" : "").add(host).add(is_six ? "]:" : ":").add_number(port_of(address));
  } else {
    const Path file = file_of(address, size);
    what.add(file.size() ? file.view() : "another program's socket");
  }
  return refuse(port_name(socket, address, size).view(), what.view());
}

}  // namespace rehearsal

// Python's HTTP clients call this around their connections, since each of their requests is checked.
extern "C" __attribute__((visibility("default"))) void alloclab_rehearsal_opens_http(int opens) {
  rehearsal::is_opening_http = opens;
}
