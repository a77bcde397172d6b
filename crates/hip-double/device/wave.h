// Operations across a wave. Each lane leaves its operands on its stack and waits; the scheduler then
// calls the operation once, for all the lanes that wait at the same place in the source.

// A default argument, so it gives the caller's place.
#define SITE size_t site = size_t(__builtin_LINE()) << 32 | __builtin_COLUMN()

namespace model {

MODEL void join(WaveOperation operation, void *operands, size_t site) {
  Thread *self = block->running;
  self->operation = operation;
  self->operands = operands;
  self->site = site;
  suspend(AtWaveOperation);
}

MODEL int first(Mask lanes) { return __builtin_ctzll(lanes); }

template <class T> struct Shuffle {
  T value;
  int source;
  T result;

  static const char *run(Thread *wave, Mask active) {
    for (Mask rest = active; rest; rest &= rest - 1) {
      auto lane = (Shuffle *)wave[first(rest)].operands;
      // As with ds_bpermute_b32, a lane that takes no part reads as zero.
      lane->result = active >> lane->source & 1 ? ((Shuffle *)wave[lane->source].operands)->value : T{};
    }
    return nullptr;
  }
};

template <class T> MODEL T shuffle(T value, int source, size_t site) {
  Shuffle<T> operands{value, source & (warpSize - 1)};
  join(Shuffle<T>::run, &operands, site);
  return operands.result;
}

struct Ballot {
  bool vote;
  Mask result;

  static const char *run(Thread *wave, Mask active) {
    Mask votes = 0;
    for (Mask rest = active; rest; rest &= rest - 1)
      votes |= Mask(((Ballot *)wave[first(rest)].operands)->vote) << first(rest);
    for (Mask rest = active; rest; rest &= rest - 1)
      ((Ballot *)wave[first(rest)].operands)->result = votes;
    return nullptr;
  }
};

} // namespace model

MODEL unsigned __lane_id() { return model::block->running->lane; }

template <class T> MODEL T __shfl(T value, int lane, int width = warpSize, SITE) {
  return model::shuffle(value, (__lane_id() & -width) + (lane & (width - 1)), site);
}

template <class T> MODEL T __shfl_xor(T value, int mask, int width = warpSize, SITE) {
  int self = __lane_id(), other = self ^ mask;
  return model::shuffle(value, other < (self & -width) + width ? other : self, site);
}

template <class T> MODEL T __shfl_up(T value, unsigned delta, int width = warpSize, SITE) {
  unsigned self = __lane_id();
  return model::shuffle(value, delta <= self % width ? self - delta : self, site);
}

template <class T> MODEL T __shfl_down(T value, unsigned delta, int width = warpSize, SITE) {
  unsigned self = __lane_id();
  return model::shuffle(value, delta < width - self % width ? self + delta : self, site);
}

MODEL model::Mask __ballot(int vote, SITE) {
  model::Ballot operands{vote != 0};
  model::join(model::Ballot::run, &operands, site);
  return operands.result;
}

MODEL model::Mask __activemask(SITE) { return __ballot(1, site); }
MODEL int __any(int vote, SITE) { return __ballot(vote, site) != 0; }
MODEL int __all(int vote, SITE) { return __ballot(!vote, site) == 0; }
MODEL void __syncwarp(SITE) { __ballot(1, site); }
MODEL void __builtin_amdgcn_wave_barrier(SITE) { __ballot(1, site); }

MODEL int __builtin_amdgcn_ds_bpermute(int byte, int value, SITE) {
  return model::shuffle(value, byte >> 2, site);
}

MODEL int __builtin_amdgcn_readlane(int value, int lane, SITE) { return model::shuffle(value, lane, site); }

MODEL int __builtin_amdgcn_readfirstlane(int value, SITE) {
  return model::shuffle(value, model::first(__activemask(site)), site);
}

#undef SITE
