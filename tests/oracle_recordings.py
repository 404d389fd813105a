"""Files as other programs write them, for tests/cli/importing.rs. A job works in the current folder."""

import io
import json
import math
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

START = 1_700_000_000 * 10**9
IMAGE, COMPRESSED, ODOMETRY = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage", "nav_msgs/msg/Odometry"


def messages(store, compressed, start):
    """Six seconds on a circle of 2 m at 0.5 rad/s, with pictures whose red tells the time, and a depth camera."""

    def make(kind, *fields):
        return store.types[kind if "/" in kind else f"geometry_msgs/msg/{kind}"](*fields)

    def header(time):
        stamp = make("builtin_interfaces/msg/Time", *divmod(start + time, 10**9))
        is_ros1 = "seq" in store.types["std_msgs/msg/Header"].__dataclass_fields__
        return make("std_msgs/msg/Header", *[7] * is_ros1, stamp, "odom")

    for time in range(-30 * 10**6, 6100 * 10**6, 35 * 10**6):
        yaw, still = 0.5 * time / 1e9, make("Vector3", 0, 0, 0)
        point = make("Point", 2 * math.sin(yaw) + 1e-9 * (start != START), 2 - 2 * math.cos(yaw), 0.2)
        pose = make("Pose", point, make("Quaternion", 0, 0, math.sin(yaw / 2), math.cos(yaw / 2)))
        parts = (
            make("PoseWithCovariance", pose, np.zeros(36)),
            make("TwistWithCovariance", make("Twist", still, still), np.zeros(36)),
        )
        yield time, "/odom", make(ODOMETRY, header(time), "base_link", *parts)
    for frame in range(72):
        time, pixels = frame * 10**9 // 12, np.full((12, 16, 3), (3 * frame, 100, 200), np.uint8)
        if compressed:
            Image.fromarray(pixels).save(file := io.BytesIO(), compressed, quality=95)
            message = make(COMPRESSED, header(time), compressed, np.frombuffer(file.getvalue(), np.uint8))
        else:
            rows = np.pad(pixels[..., ::-1].reshape(12, 48), ((0, 0), (0, 3)))
            message = make(IMAGE, header(time), 12, 16, "bgr8", 0, 51, rows.ravel())
        yield time + 80 * 10**6, "/camera/image", message
        yield time, "/camera/depth", make(IMAGE, header(time), 2, 2, "16UC1", 0, 4, np.zeros(8, np.uint8))


def record(writer, store, serialize, compressed):
    with writer:
        connections, start = {}, START + 10**14 * (compressed == "png")
        for time, topic, message in sorted(messages(store, compressed, start), key=lambda it: it[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
            writer.write(connections[topic], start + time, serialize(message, message.__msgtype__))


def bags():
    Path("bags").mkdir()
    store = get_typestore(Stores.ROS1_NOETIC)
    for packing, compressed in (("NONE", None), ("BZ2", "jpeg"), ("LZ4", "png")):
        writer = rosbag1.Writer(f"bags/{packing}.bag")
        writer.chunk_threshold = 20_000
        if packing != "NONE":
            writer.set_compression(rosbag1.Writer.CompressionFormat[packing])
        record(writer, store, store.serialize_ros1, compressed)
    store = get_typestore(Stores.ROS2_HUMBLE)
    for storage in rosbag2.StoragePlugin:
        for mode in rosbag2.CompressionMode:
            if (storage.name, mode.name) != ("SQLITE3", "STORAGE"):
                writer = rosbag2.Writer(f"bags/{storage.name}-{mode.name}", version=9, storage_plugin=storage)
                writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)

                def serialize(message, kind, little=mode.name != "FILE"):
                    return store.serialize_cdr(message, kind, little_endian=little)

                record(writer, store, serialize, "jpeg" if mode.name == "MESSAGE" else None)


def images():
    """Each form of one picture, beside what it should be read as."""
    picture = Image.open("room/frames/walk_00000/0.jpg").resize((64, 48))
    grey, turned = picture.convert("L"), Image.Exif()
    turned[0x0112] = 6
    Path("forms").mkdir()
    Path("plain").mkdir()
    forms = [
        (grey, "jpg", {}),
        (grey.convert("LA"), "png", {}),
        (picture.convert("RGBA"), "PNG", {}),
        (picture.convert("P"), "png", {}),
        (picture.convert("CMYK"), "jpeg", {}),
        (Image.fromarray(np.array(grey).astype(np.uint16) * 257), "png", {}),
        (picture, "JPG", {"progressive": True}),
        (picture.rotate(90, expand=True), "jpg", {"exif": turned}),
    ]
    for number, (form, extension, options) in enumerate(forms):
        form.save(path := f"forms/{number}.{extension}", quality=95, **options)
        plain = grey if form.mode == "I;16" else ImageOps.exif_transpose(Image.open(path))
        plain.convert("RGB").save(f"plain/{number}.png")


def modes():
    return sorted({(image.format, image.mode, *image.size) for image in map(Image.open, Path("made").rglob("*.jpg"))})


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
