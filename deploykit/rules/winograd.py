"""DK148 A dense convolution that needs fewer multiply-adds in Winograd's form

What: A convolution with a stride of 1 and 3, 5 or 7 taps along an axis, with enough channels.
Why: XNNPACK computes each result by itself. Neighbouring results share most of their inputs, so a
tile of them needs only a half to a quarter of the products.
Example:
    nn.Conv2d(128, 128, 3, padding=1)
Remedy: `export` writes the layer as depthwise convolutions, smaller convolutions and sums. That
rounds worse and has larger weights, so the plan chooses the form of each layer, and `check` does
not report this rule.
"""

KERNELS = "DWConv|Add|Subtract"
PLANNED = True
