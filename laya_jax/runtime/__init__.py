"""From rows to logits: buckets, packing, compiled steps and devices."""
