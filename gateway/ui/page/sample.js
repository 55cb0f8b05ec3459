// A first prompt that is long enough for its reading to be felt.

const TEXT = `A lighthouse is a tower with a bright lamp at its top, which warns ships of rocks and
guides them into harbour. The earliest were open fires on hilltops. Raising the fire on a tower let
sailors see it from farther away, since the curve of the Earth hides a low light after a few miles.

For many centuries the fuel was wood or coal, and most of the light was lost to the sky. Oil lamps
with polished mirrors did better. The great improvement was the stepped lens, which is built from
rings of glass prisms. It gathers nearly all of a lamp's light into one level beam, and weighs far
less than a solid lens of the same size. The largest were taller than a person, and turned on a bath
of mercury so smoothly that one finger could move them.

Sailors must know which light they are seeing, so each lighthouse has a pattern of its own. One
may flash twice every ten seconds, and its neighbour once every five. Some show red toward a reef
and white over safe water. By day the tower itself is the signal, which is why many are painted with
bands, spirals or squares. In fog no light is of use, and a bell or a horn takes over.

The keepers lived at the foot of the tower, or inside it if it stood on a rock at sea. They lit the
lamp at sunset, trimmed the wicks, and wound the clockwork that turned the lens, often every two
hours through the night. In the morning they cleaned the soot from the glass, and wrote the weather
and every passing ship in a log. A supply boat brought food, oil and letters when the sea allowed,
and in winter it might not come for weeks.

Electric lamps and automatic switches ended that life, and today almost no lighthouse has a keeper.
Many run on solar panels and batteries, and report their faults by radio. Ships now find their way
by satellite, but the lights are still kept burning, because they work when a ship's electronics do
not. The keepers' houses have become museums and inns.`;

const QUESTION = "What did the supply boat bring to the keepers?";

export const SAMPLE = `About lighthouses\n\n${TEXT.replace(/(?<=.)\n(?=.)/g, " ")}\n\n${QUESTION}`;
