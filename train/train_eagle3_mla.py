"""accelerate launch train/train_eagle3_mla.py RECIPE [key=value ...]"""

from eagle3_mla.cli.train_commands import launch

if __name__ == "__main__":
    launch()
