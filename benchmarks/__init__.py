"""Speed, memory and precision beside other Laya runtimes. See docs/performance.md."""
