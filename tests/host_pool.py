"""A host pool whose copies happen only when they are waited for, as late as a GPU's stream may make them."""

from fullpipe.features.offload.activations import HostPool


class LatePool(HostPool):
    """Until then their targets are NaN. Its pages are small, so that most tensors lie across two."""

    def __init__(self, device, page=1 << 12):
        super().__init__(device, page)
        self.pages, self.queue, self.moved = [], [], 0

    def take_page(self):
        new = not self.free_pages
        page = super().take_page()
        self.pages += [page] * new
        return page

    def start_copies(self, pairs):
        pages = {page.untyped_storage().data_ptr() for page in self.pages}
        for target, _ in pairs:
            if target.untyped_storage().data_ptr() not in pages:
                target.fill_(0xFF)
        self.queue.append(own := list(pairs))

        def wait():
            while any(queued is own for queued in self.queue):  # a stream keeps its order
                for target, source in (copies := self.queue.pop(0)):
                    self.moved += target.copy_(source).nbytes
                copies.clear()

        return wait


def use_late_pool(pipe, **options):
    pipe._engine.hooks.offloader.pool = LatePool(pipe.device, **options)
    return pipe._engine.hooks.offloader.pool
