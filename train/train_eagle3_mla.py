"""accelerate launch train/train_eagle3_mla.py RECIPE [key=value ...]"""

from eagle3_mla.cli.commands.train import launch

if __name__ == "__main__":
    launch()
