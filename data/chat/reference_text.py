"""A built-in conversation that any working language model predicts well. It is model-written.

The capture check scores it, to tell a target that is read wrongly from data that is merely hard.
"""

import numpy as np

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.conversations.conversation import BadRow, Conversation, Message
from eagle3_mla.data.stores.tokens import Sample

_QUESTION = "Explain the water cycle."
_ANSWER = """\
The water cycle is the continuous movement of water on, above, and below the surface of the Earth. It is \
driven by energy from the sun and by the force of gravity. The main stages of the water cycle are \
evaporation, transpiration, condensation, precipitation, runoff, and infiltration.

1. Evaporation: The sun heats the water in oceans, lakes, and rivers. As the water gets warmer, some of it \
changes from a liquid into a gas called water vapor. The water vapor rises into the atmosphere. Most of the \
water vapor in the atmosphere comes from the oceans, because they cover about 70% of the Earth's surface.

2. Transpiration: Plants absorb water from the soil through their roots. The water moves up through the \
stem to the leaves, where it is released into the air as water vapor through small openings called stomata. \
Forests release a large amount of water into the atmosphere in this way.

3. Condensation: As the water vapor rises higher into the atmosphere, it cools and changes back into tiny \
droplets of liquid water. These droplets form around small particles in the air, such as dust, salt, and \
smoke. When many droplets come together, they form clouds. You can see the same process when drops of water \
form on the outside of a cold glass on a hot day.

4. Precipitation: When the droplets in a cloud become too large and heavy to stay in the air, they fall to \
the ground. Depending on the temperature, the water may fall as rain, snow, sleet, or hail. Precipitation \
is the main source of fresh water for plants, animals, and people.

5. Runoff: Some of the water that falls on land flows over the surface of the ground and into streams, \
rivers, and lakes. Eventually, most of this water makes its way back to the ocean. Along the way, it \
carries soil and nutrients from one place to another, and it slowly changes the shape of the land.

6. Infiltration: The rest of the water soaks into the ground. Some of it stays in the soil, where it can be \
used by plants. Some of it moves deeper and becomes groundwater, which is stored in layers of rock and sand \
called aquifers. Many people around the world depend on groundwater for drinking and for growing crops.

The water cycle is important for several reasons. First, it provides the fresh water that all living things \
need in order to survive. Second, it helps to regulate the Earth's climate by moving heat from one part of \
the planet to another. Third, it helps to clean the water, because salt and other impurities are left \
behind when water evaporates.

Human activities can have a significant impact on the water cycle. For example, cutting down forests \
reduces the amount of water that plants release into the atmosphere, which can lead to less rainfall. Roads \
and buildings prevent water from soaking into the ground, which increases the risk of flooding. In \
addition, burning fossil fuels releases carbon dioxide and other greenhouse gases into the atmosphere. As \
the planet gets warmer, glaciers melt, sea levels rise, and extreme weather events, such as floods and \
droughts, become more frequent and more severe.

There are many simple things that you can do to save water at home. You can turn off the tap while you \
brush your teeth, take shorter showers, and fix leaks as soon as possible. You can also run the washing \
machine and the dishwasher only when they are full, and water your garden early in the morning or late in \
the evening to reduce evaporation.

In summary, water evaporates from oceans, lakes, and rivers, and plants release water vapor through their \
leaves. The water vapor rises into the atmosphere, where it cools and condenses to form clouds. The water \
then falls back to the ground as rain, snow, sleet, or hail. Some of it flows into streams and rivers, and \
some of it soaks into the ground and becomes groundwater. Eventually, the water returns to the ocean, and \
the cycle begins again. By understanding how the water cycle works, we can make better decisions about how \
to use and protect this valuable resource for future generations."""


def reference_sample(encoder: RowEncoder) -> Sample | None:
    """Return the conversation as a run's samples are encoded, or None if `data.max_length` is too short.

    Only its later half is supervised, because wrong positions show more the deeper they are.
    """
    try:
        encoded = encoder.encode(Conversation((Message("user", _QUESTION), Message("assistant", _ANSWER))))
    except BadRow:
        return None
    sample = encoded.samples[0]
    is_late = np.arange(len(sample.tokens)) >= len(sample.tokens) // 2 - 1
    return Sample(sample.tokens, sample.mask & is_late)
