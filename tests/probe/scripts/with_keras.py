import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
from common import Ledger


class Model(keras.Sequential):
    def train_step(self, data):
        Ledger.samples = len(data[0])
        Ledger.updated()
        return super().train_step(data)


model = Model([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
x = np.random.rand(47, 4).astype("float32")
model.fit(x[:37], x[:37, :1], batch_size=4, epochs=1000, validation_data=(x[37:], x[37:, :1]))
