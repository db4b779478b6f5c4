// When work runs: a clock for the host and for each stream, advanced by the work that is issued.
//
// The streams of a card share one set of SMs, one copy engine for each direction and one link of each kind, so nothing
// runs above its rate.
#include <array>
#include <unordered_map>
#include <utility>

#include "state.hpp"
#include "unit.hpp"

namespace vgpu {
Rates rates;
std::atomic<bool> timing{false};

namespace {

constexpr double kCopyStartSeconds = 2e-6;
constexpr double kPageableBytesPerSecond = 10e9;  // the driver stages such a copy through a buffer of its own

struct OneCard {
  Unit sms, to_device, to_host, peers, network;
  std::unordered_map<cudaStream_t, Moment> streams;
  std::array<double, kQueuedLaunches> queued_ends{};  // of the latest kernels, as a ring
  size_t kernels = 0;
  double busy_seconds = 0;  // of the SMs
  double lent_seconds = 0;  // of the SMs, to collectives
};

struct Timeline {
  Moment host{0, kHost};
  std::array<OneCard, kMostCards> cards;
  std::unordered_map<cudaStream_t, int> card_of_stream;  // that was current at its first use
  std::unordered_map<cudaEvent_t, Moment> events;

  OneCard& here() { return cards[current_card()]; }

  // A program may wait for a stream while another card is current.
  Moment& clock(cudaStream_t stream) {
    stream = named_stream(stream);
    return cards[card_of_stream.try_emplace(stream, current_card()).first->second].streams[stream];
  }

  double run(Unit& unit, cudaStream_t stream, double seconds, Cause cause) {
    Moment& own = clock(stream);
    unit.forget_gaps_before(host.at);
    own = {unit.take(later(own, host), seconds), cause};
    return own.at;
  }

  // Until its next launch, the card is then kept waiting by other cards if they kept the host waiting.
  void host_waits_for(Moment moment) { host = later(host, {moment.at, moment.cause == kCard ? kHost : moment.cause}); }
};

Timeline& timeline = *new Timeline;

struct Collective {
  double seconds, sm_seconds;
  bool leaves_the_machine;
};

thread_local Collective announced;

}  // namespace

void run_on_sms(cudaStream_t stream, double seconds) {
  if (capture_takes(stream, seconds)) return;
  OneCard& here = timeline.here();
  double& oldest_end = here.queued_ends[here.kernels++ % kQueuedLaunches];
  timeline.host_waits_for({oldest_end});
  oldest_end = timeline.run(here.sms, stream, seconds, kCard);
  here.busy_seconds += seconds;
  timeline.host.cause = kHost;
}

void time_host(double seconds) {
  if (timing) timeline.host.at += seconds;
}

void time_copy(cudaStream_t stream, double bytes, bool to_device, bool is_pinned) {
  if (!timing) return;
  Lock lock(mutex);
  time_issue();
  const double rate = is_pinned ? rates.link_bytes : std::min(rates.link_bytes, kPageableBytesPerSecond);
  const double seconds = kCopyStartSeconds + bytes / rate;
  if (capture_takes(stream, seconds)) return;
  const Cause cause = timeline.clock(stream).at > timeline.host.at ? timeline.clock(stream).cause : kCard;
  timeline.run(to_device ? timeline.here().to_device : timeline.here().to_host, stream, seconds, cause);
}

void time_peer_copy(cudaStream_t stream, double bytes) {
  if (!timing) return;
  Lock lock(mutex);
  time_issue();
  const double seconds = kCopyStartSeconds + bytes / rates.peer_bytes;
  if (!capture_takes(stream, seconds)) timeline.run(timeline.here().peers, stream, seconds, kOtherCards);
}

// One collective of PyTorch's may be many calls of NCCL. The first takes all the time that was announced.
void time_collective(cudaStream_t stream) {
  if (!timing || !announced.seconds) return;
  Lock lock(mutex);
  time_host(rates.operator_seconds);
  const auto [seconds, sm_seconds, leaves_the_machine] = std::exchange(announced, {});
  if (capture_takes(stream, seconds)) return;
  OneCard& here = timeline.here();
  const double end = timeline.run(leaves_the_machine ? here.network : here.peers, stream, seconds, kOtherCards);
  here.sms.take({end - seconds, kOtherCards}, sm_seconds);
  here.lent_seconds += sm_seconds;
}

void time_order(Order order, cudaStream_t stream, cudaEvent_t event) {
  if (!timing) return;
  Lock lock(mutex);
  Moment& own = timeline.clock(stream);
  switch (order) {
    case Order::kRecord: timeline.events[event] = later(own, timeline.host); break;
    case Order::kForget: timeline.events.erase(event); break;
    case Order::kStreamWaits: own = later(own, timeline.events[event]); break;
    case Order::kHostWaitsForEvent: timeline.host_waits_for(timeline.events[event]); break;
    case Order::kHostWaitsForStream: timeline.host_waits_for(own); break;
    case Order::kHostWaitsForDevice:
      for (const auto& [_, each] : timeline.here().streams) timeline.host_waits_for(each);
  }
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

void vgpu_start_timeline(const Rates* sustained) {
  Lock lock(mutex);
  rates = *sustained;
  timeline = Timeline{};
  empty_cache();
  timing = true;
}

// Gives when the work so far will be done, and how long the busiest card waited until then for the host and for others.
// Copies and collectives that nothing waits for yet are left out: they may overlap what comes next.
void vgpu_read_timeline(double* reading) {
  Lock lock(mutex);
  Moment now;
  const OneCard* busiest = &timeline.here();
  for (const OneCard& each : timeline.cards) {
    now = later(now, {each.sms.free_at()});
    if (each.busy_seconds > busiest->busy_seconds) busiest = &each;
  }
  now = later(later(now, timeline.clock(nullptr)), timeline.host);
  reading[0] = now.at;
  reading[1] = busiest->sms.idle_seconds(kHost, now);
  reading[2] = busiest->sms.idle_seconds(kOtherCards, now) + busiest->lent_seconds;
}

// What this thread's next collective takes, and how much of the SMs' time its kernel takes meanwhile.
void vgpu_announce_collective(double seconds, double sm_seconds, int leaves_the_machine) {
  announced = {seconds, sm_seconds, leaves_the_machine != 0};
}

// The card waits for other cards, as a stage of a pipeline does until its turn.
void vgpu_wait_for_other_cards(cudaStream_t stream, double seconds) {
  Lock lock(mutex);
  Moment& own = timeline.clock(stream);
  own = {later(own, timeline.host).at + seconds, kOtherCards};
}

}  // extern "C"
