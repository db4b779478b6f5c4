# A real GPU if there is one and no device option is given; else this virtual card.
defaults:
  - rtx3090
  - _self_

kind: auto
