"""LoRA through peft: new adapters, and adapters that were saved."""
