"""What ipubench relies on in PopTorch. These tests run against PopTorch where it is installed, and against the
stand-in in tests/standin/ elsewhere, so the two cannot drift apart unnoticed. None needs an IPU."""
