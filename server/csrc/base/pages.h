// Zeroed memory straight from the system: taken only when touched, and given back when freed.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace graft::GRAFT_VARIANT {

class Pages {
 public:
  explicit Pages(size_t bytes, [[maybe_unused]] bool huge = true) : bytes_(bytes) {
    mapping_ = mmap(nullptr, bytes + kHuge, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    // Whole huge pages only, so that a small matrix does not occupy a large page.
    if (bytes >= kHuge) madvise(data(), bytes / kHuge * kHuge, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }
  Pages(const Pages&) = delete;
  ~Pages() { munmap(mapping_, bytes_ + kHuge); }

  std::byte* data() const {
    return reinterpret_cast<std::byte*>((reinterpret_cast<uintptr_t>(mapping_) + kHuge - 1) / kHuge * kHuge);
  }
  size_t size() const { return bytes_; }

 private:
  static constexpr size_t kHuge = 2 << 20;
  size_t bytes_;
  void* mapping_;
};

// Lays weights end to end, so that those smaller than a huge page share one.
class Arena {
 public:
  std::shared_ptr<std::byte> take(size_t bytes) {
    if (!chunk_ || used_ + bytes > chunk_->size()) {
      chunk_ = std::make_shared<Pages>(std::max(bytes, kChunk));
      used_ = 0;
    }
    std::byte* const data = chunk_->data() + used_;
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    return {chunk_, data};
  }

 private:
  static constexpr size_t kChunk = 256 << 20, kAlignment = 128;
  std::shared_ptr<Pages> chunk_;
  size_t used_ = 0;
};

}  // namespace graft::GRAFT_VARIANT
