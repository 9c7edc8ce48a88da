# Stage 2 of Caissa's recipe (docs/recipe.md): from the net of stage 1, on game results alone.
# The rest are the defaults: a rate of 1e-4 that falls over 150B positions, and lambda 0.
name: stage2
net: stage1/stage1.pnn
bucketLeak: 0.5
stopAt: 150B
